"""After a change below a script's line, run this file, so that the runner knows the script as unedited."""

import json
from pathlib import Path

from rlhf_run import second_part

ROOT = Path(__file__).parents[2]

if __name__ == "__main__":
    known = json.loads(second_part.KNOWN.read_text())
    for script, names in known.items():
        for name, digest in second_part.digests((ROOT / f"{script}.py").read_bytes()).items():
            names[name] = sorted({*names.get(name, []), digest})
    parts = [",\n".join(f'  "{key}": {json.dumps(x)}' for key, x in sorted(names.items())) for names in known.values()]
    second_part.KNOWN.write_text("{" + ",\n".join(f'"{x}": {{\n{part}\n}}' for x, part in zip(known, parts)) + "}\n")
