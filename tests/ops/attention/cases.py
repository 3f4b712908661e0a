"""The calls that every backend must get right. Sizes straddle the tile, vector and span sizes of the kernels."""

from dataclasses import dataclass

import torch

from stratformer.ops import AttentionPattern
from tests.ops.attention.oracle import TABLES, Call

WINDOWS = ((5, 19), (1, 1), (0, 3), (2, 0), (3, 9))  # (queries, keys) of each group
SETS = ((35, 33), (0, 4), (3, 0), (66, 18))


@dataclass(frozen=True)
class Case:
    sizes: tuple[tuple[int, int], ...] = WINDOWS
    kind: str = "groups"  # or "offsets", or "pairs", where each query is a group of its own
    heads: int = 2
    width: int = 16
    value_width: int | None = None
    tables: tuple[str, ...] = ()
    bins: int = 12
    mask: str | None = None  # "shared" by the heads or "per head", like bias
    bias: str | None = None
    causal: bool = False
    ranks: bool = False
    dropout: float = 0.0
    scale: float | None = None
    magnitude: float = 1.0  # of q and k
    large: bool = False  # too slow for the Triton interpreter with the tiles of a GPU

    def build(self, dtype):
        """Inputs of `dtype`, with tables and bias in float32 or better."""
        with torch.random.fork_rng([]):
            torch.manual_seed(len(repr(self)))
            return self._build(dtype, torch.promote_types(dtype, torch.float32))

    def _build(self, dtype, sum_dtype):
        groups, pairs, pattern = self._pattern()
        queries, keys, heads = pattern.num_queries, pattern.num_keys, self.heads
        widths = {"q": self.width, "k": self.width, "v": self.value_width or self.width}
        leaves = {name: torch.randn(queries if name == "q" else keys, heads, widths[name]) for name in widths}
        leaves = {name: (x if name == "v" else x * self.magnitude).to(dtype) for name, x in leaves.items()}
        for name in self.tables:
            leaves[name] = (torch.randn(self.bins, heads, widths[name[0]], 3) / widths[name[0]] ** 0.5).to(sum_dtype)
        per_pair = {"shared": (len(pairs),), "per head": (len(pairs), heads)}
        if self.bias:
            bias = torch.randn(per_pair[self.bias])
            leaves["bias"] = bias.masked_fill(bias < -1.5, -torch.inf).to(sum_dtype)

        grad_out = torch.randn(queries, heads, widths["v"]).to(dtype)
        call = Call(groups, pairs, pattern, leaves, grad_out, torch.randn(queries, heads).to(dtype))
        if self.tables:
            # Points of a lattice lie exactly on bin borders, and some differences fall outside the tables.
            xyz = (torch.randint(self.bins * 3 // 4 + 1, (rows, 3)) * 0.01 + 3.0 for rows in (queries, keys))
            call.position = (*xyz, self.bins // 2 * 0.01, 0.01)
        if self.mask:
            call.mask = torch.rand(per_pair[self.mask]) < 0.6
            call.mask[: self.sizes[0][1]] = False  # a whole row, where pairs are in group order
        if self.ranks:
            call.ranks = torch.randint(9, (queries,)), torch.randint(9, (keys,))
        call.keywords = {"causal": self.causal, "dropout": self.dropout}
        if self.scale is not None:
            call.keywords["scale"] = self.scale
        return call

    def _pattern(self):
        query_offsets, key_offsets = (torch.tensor([(0, 0), *self.sizes]).cumsum(0)).unbind(1)
        queries, keys = int(query_offsets[-1]), int(key_offsets[-1])
        if self.kind == "offsets":
            query_index, key_index = torch.arange(queries), torch.arange(keys)
            pattern = AttentionPattern.from_offsets(query_offsets, key_offsets)
        else:
            # Two queries are in no group. Groups share keys, and without dropout a list may repeat one.
            queries, keys = queries + 2, max([0, *(count for _, count in self.sizes)]) + 3
            query_index = torch.randperm(queries)
            lists = (torch.randperm(keys)[:n] if self.dropout else torch.randint(keys, (n,)) for _, n in self.sizes)
            key_index = torch.cat([*lists, torch.tensor([keys + 5])])  # ignored: past the last offset
            pattern = AttentionPattern.from_groups(query_offsets, query_index, key_offsets, key_index, queries, keys)
        query_lists = query_index.tensor_split(query_offsets)[1:-1]
        key_lists = key_index.tensor_split(key_offsets)[1:-1]
        groups = [(ours.tolist(), theirs.tolist()) for ours, theirs in zip(query_lists, key_lists, strict=True)]
        pairs = [(query, key) for ours, theirs in groups for query in ours for key in theirs]
        if self.kind == "pairs":
            pairs = [pairs[place] for place in torch.randperm(len(pairs))]
            groups = [([row], [key for query, key in pairs if query == row]) for row in range(queries)]
            pattern = AttentionPattern.from_pairs(*torch.tensor(pairs).unbind(1), queries, keys)
        return groups, pairs, pattern


_EVERY_KEYWORD = {"mask": "per head", "bias": "per head", "causal": True, "dropout": 0.3, "scale": 0.4}
_ONE_WINDOW = {"sizes": ((5, 11),), "heads": 1}

CASES = {
    "windows": Case(),
    "windows with tables": Case(tables=TABLES, bins=64),
    "windows with every keyword": Case(tables=TABLES, width=5, value_width=19, **_EVERY_KEYWORD),
    "more groups than programs": Case(((1, 2), (0, 1), (2, 0), (0, 0)) * 2 + ((5, 9),), tables=TABLES),
    "query table": Case(**_ONE_WINDOW, tables=("query_table",), scale=-0.7),
    "key table": Case(**_ONE_WINDOW, tables=("key_table",), bins=1),
    "value table": Case(**_ONE_WINDOW, tables=("value_table",), bins=80),
    "many bins": Case(((4, 8),), heads=1, tables=TABLES, bins=300),
    "ranks": Case(causal=True, ranks=True, heads=1),
    "shared mask and bias": Case(((3, 9), (2, 2)), heads=3, mask="shared", bias="shared"),
    "sets": Case(SETS, "offsets"),
    "sets with every keyword": Case(SETS, "offsets", width=24, value_width=8, **_EVERY_KEYWORD),
    "sets with ranks": Case(SETS, heads=1, causal=True, ranks=True, mask="shared"),
    "sets of nine": Case(((9, 17), (9, 40)), heads=1, causal=True),
    "pairs": Case(((2, 19), (1, 1), (2, 0)), "pairs", heads=1, mask="shared", bias="shared", causal=True),
    "pairs with tables": Case(((2, 19), (1, 3)), "pairs", tables=TABLES, bias="per head", dropout=0.5),
    "long key lists": Case(((20, 700), (12, 40)), "offsets", heads=1, mask="shared"),
    "long causal key list": Case(((9, 260),), "offsets", causal=True, dropout=0.2),
    "long key list with tables": Case(((1, 270), (1, 5)), heads=1, tables=TABLES),
    "head of 1": Case(**_ONE_WINDOW, width=1, tables=TABLES),
    "head of 32": Case(**_ONE_WINDOW, width=32, tables=TABLES),
    "head of 64": Case(((33, 40),), heads=1, width=64),
    "head of 128": Case(((17, 20),), heads=1, width=128, value_width=100),
    "head of 300": Case(((2, 6),), heads=1, width=300, value_width=7, tables=TABLES),
    "huge logits": Case(((5, 19), (3, 9)), heads=1, magnitude=100.0),
    "huge logits in a long list": Case(((9, 300),), "offsets", heads=1, magnitude=100.0),
    "all dropped": Case(**_ONE_WINDOW, dropout=1.0),
    "no groups": Case((), tables=TABLES, bias="shared"),
    "no pairs": Case(((3, 0), (0, 4)), tables=TABLES, mask="shared"),
    "no queries": Case(((0, 4),), "offsets"),
    "no keys": Case(((3, 0),), "offsets", tables=TABLES),
    "many windows": Case(tuple((n % 23, n * 7 % 53) for n in range(8, 28)), tables=TABLES, bins=64, large=True),
    "large group with tables": Case(((70, 530),), heads=1, tables=TABLES, bins=80, **_EVERY_KEYWORD, large=True),
    "patches": Case(((130, 300), (29, 300)), width=18, large=True),
    "patch with odd channels": Case(((47, 101),), heads=1, width=3, value_width=23, magnitude=30.0, large=True),
    "masked patch": Case(((45, 290), (16, 13)), width=18, mask="shared", large=True),
    "decoder": Case(((100, 1100), (100, 130)), "offsets", mask="shared", large=True),
    "long sequence": Case(((300, 300), (140, 70)), "offsets", heads=1, width=32, causal=True, large=True),
}
