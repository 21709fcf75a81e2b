"""Write the tables at the end of docs/operators.md from the registry."""

from collections import defaultdict
from pathlib import Path

import onnx

from onnxc.frontend.registry import OWN_DOMAIN, definitions

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARKER = "<!-- The rest is generated: python tests/conformance/operators_page.py -->\n"


def schemas():
    """Return every version of every standard operator that inference uses."""
    found = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        if "training" not in schema.domain:
            found[schema.domain, schema.name].append(schema)
    return found


def _rows():
    standard, defined = schemas(), definitions()
    for key in sorted(key for key in {*standard, *defined} if key[0] != OWN_DOMAIN):
        versions = [schema.since_version for schema in standard[key]]
        if key in defined:
            since = max(min(d.since for d in defined[key]), min(versions, default=1))
            limits = dict.fromkeys(d.limits for d in defined[key] if d.limits)
            yield *key, f"{since}+", "; ".join(limits)
        elif any(schema.all_function_opset_versions for schema in standard[key]):
            yield *key, f"{min(versions)}+", "runs as its ONNX function body"
        else:
            yield *key, "none", "missing"


def current_page():
    tables = defaultdict(list)
    for domain, name, opsets, limits in _rows():
        tables[domain or "ai.onnx"].append(f"| {name} | {opsets} | {limits} |\n")
    head = "| Operator | Opsets | Notes and limits |\n|---|---|---|\n"
    sections = (f"\n## {domain}\n\n{head}{''.join(rows)}" for domain, rows in tables.items())
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(current_page())
