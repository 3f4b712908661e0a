import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "layers.md"


def test_the_examples_of_the_layers_page_run():
    examples = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    assert examples
    session = {}
    for example in examples:
        exec(compile(example, str(PAGE), "exec"), session)
