"""The decoder as Mask3D builds it: scenes padded to the longest, loops over scenes, and torch's own attention.

It borrows a `QueryDecoder`'s weights and none of its logic.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from stratformer.models import QueryPrediction
from stratformer.models.heads.decoder.decoder import Decoded


def split(values, offsets):
    return values.split(offsets.diff().tolist())


def farthest_points(xyz, eligible, count):
    picks, gap = [], torch.where(eligible, torch.inf, -1)
    while len(picks) < count and gap.max() >= 0:
        picks.append(int(gap.argmax()))
        gap = torch.minimum(gap, (xyz - xyz[picks[-1]]).square().sum(1))
        gap[picks[-1]] = -1
    return torch.tensor(picks + [-1] * (count - len(picks)))


def torch_attention(weights, queries, keys, values, blocked):
    """Inputs are [B, length, D], and `blocked` is [B, queries, keys]."""
    maps = (weights.query, weights.key, weights.value)
    output, _ = F.multi_head_attention_forward(
        *(x.transpose(0, 1) for x in (queries, keys, values)),
        embed_dim_to_check=queries.shape[2],
        num_heads=weights.heads,
        in_proj_weight=torch.cat([linear.weight for linear in maps]),
        in_proj_bias=torch.cat([linear.bias for linear in maps]),
        bias_k=None,
        bias_v=None,
        add_zero_attn=False,
        dropout_p=0.0,
        out_proj_weight=weights.out.weight,
        out_proj_bias=weights.out.bias,
        need_weights=False,
        attn_mask=blocked.repeat_interleave(weights.heads, dim=0),
    )
    return output.transpose(0, 1)


class PaddedDecoder(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.weights, self.settings = decoder, decoder.settings

    def forward(self, batch, features, pyramid, is_thing):
        weights = self.weights
        content, position, used, seeds = self.start(batch, features, is_thing)
        mask_features = weights.mask_features(features)
        centres = None if weights.votes is None else batch.xyz + weights.vote_unit * weights.votes(features)

        votes = None if centres is None else centres / weights.vote_unit
        anchors = None if votes is None else votes[seeds]

        levels, predictions = len(pyramid.levels) - 1, []
        for step in range(self.settings.rounds * levels):
            predictions.append(self.predict(content, mask_features, votes, anchors, batch.offsets))
            level = pyramid.levels[levels - step % levels]
            layer = weights.layers[step % levels if self.settings.shared_rounds else step]
            logits = predictions[-1].mask_logits
            if votes is None:
                pooled = self.pool(logits, pyramid, levels - step % levels)
            else:
                coarse = (self.pool(values, pyramid, levels - step % levels) for values in (mask_features, votes))
                pooled = self.predict(content, *coarse, anchors, level.offsets).mask_logits
                anchors = self.recentre(anchors, logits, votes, batch.offsets)
            scenes = [(part < 0) & ~(part < 0).all(0) for part in split(pooled, level.offsets)]
            blocked = pad_sequence(scenes, batch_first=True, padding_value=True).transpose(1, 2)
            source = pad_sequence(split(layer.source(level.features), level.offsets), batch_first=True)
            if self.settings.level_embedding:
                source = source + weights.level_table[step % levels]
            encoded = pad_sequence([self.encode(xyz) for xyz in split(level.xyz, level.offsets)], batch_first=True)
            content = self.layer(layer, content, position, source, encoded, blocked, used)
        predictions.append(self.predict(content, mask_features, votes, anchors, batch.offsets))
        return Decoded(predictions if self.training else predictions[-1:], used, seeds, centres, None)

    def encode(self, xyz):
        low, extent = xyz.amin(0), xyz.amax(0) - xyz.amin(0)
        unit = ((xyz - low) / (self.weights.positions.unit or extent)).nan_to_num()
        angles = 2 * math.pi * unit.to(self.weights.positions.frequencies.dtype) @ self.weights.positions.frequencies
        return torch.cat([angles.sin(), angles.cos()], dim=1)

    def start(self, batch, features, is_thing):
        queries, count = self.weights.queries, self.settings.num_queries
        if self.settings.queries == "learned":
            content, position = (t.expand(batch.num_scenes, -1, -1) for t in queries.parameters())
            return content, position, torch.ones(batch.num_scenes, count, dtype=torch.bool), None
        seeds, encoded = [], []
        for start, xyz, thing in zip(
            batch.offsets, *(split(x, batch.offsets) for x in (batch.xyz, is_thing)), strict=False
        ):
            picks = farthest_points(xyz, thing >= (thing.max() / 2 if self.settings.queries == "things" else 0), count)
            seeds.append(torch.where(picks < 0, -1, start + picks))
            encoded.append(self.encode(xyz)[picks])
        seeds, position = torch.stack(seeds), queries.position(torch.stack(encoded))
        content = queries.content(features[seeds]) if self.settings.seed_features else torch.zeros_like(position)
        return content, position, seeds >= 0, seeds

    def predict(self, content, mask_features, votes, anchors, offsets):
        heads = self.weights.heads
        normed, masks = heads.norm(content), []
        for b, rows in enumerate(split(torch.arange(len(mask_features)), offsets)):
            logits = mask_features[rows] @ heads.embedding(normed[b]).T
            if votes is not None:
                bias, slope = heads.falloff(normed[b]).T
                apart = votes[rows, None] - anchors[b]
                logits = logits + bias - F.softplus(slope) * (apart.square().sum(2) + 0.01).sqrt()
            masks.append(logits)
        iou = heads.iou(normed)[..., 0] if self.settings.iou_scores else None
        return QueryPrediction(heads.classes(normed), torch.cat(masks), iou)

    @staticmethod
    def recentre(anchors, logits, votes, offsets):
        weights = pad_sequence(split((2 * logits.detach().sigmoid() - 1).relu(), offsets), batch_first=True)
        sums = weights.mT @ pad_sequence(split(votes, offsets), batch_first=True)
        return (anchors + sums) / (1 + weights.sum(1)[..., None])

    @staticmethod
    def pool(values, pyramid, level):
        pooled = values.detach()[pyramid.order]
        for coarser in pyramid.levels[1 : level + 1]:
            pooled = torch.where(coarser.down[..., None] >= 0, pooled[coarser.down], torch.nan).nanmean(1)
        return pooled

    def layer(self, layer, x, position, source, encoded, blocked, used):
        unused = ~used[:, None].expand(-1, used.shape[1], -1)
        before, after = (layer.norms, [nn.Identity()] * 3)[:: 1 if self.settings.pre_norm else -1]
        x = after[0](
            x + torch_attention(layer.cross_attention, before[0](x) + position, source + encoded, source, blocked)
        )
        y = before[1](x)
        x = after[1](x + torch_attention(layer.self_attention, y + position, y + position, y, unused))
        return after[2](x + layer.feedforward(before[2](x)))
