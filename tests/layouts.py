"""Made-up pairs about coloured patches, in each public layout. The first response of a pair is the right one."""

import base64
import csv
import io
import json
from itertools import permutations

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from scripted import COLOURS


def message(role, *parts):
    return {"role": role, "content": [{"type": "image" if p is None else "text", "text": p} for p in parts]}


def rated(text, *ratings):
    return {"response": text, "annotations": {f"aspect {i}": {"Rating": r} for i, r in enumerate(ratings)}}


def swapped(i, *pair):
    return list(pair[::-1] if i % 2 else pair)


# By file name: (number, question, right, wrong, path, bytes) -> row
LAYOUTS = {
    "rlaif-v.parquet": lambda i, q, right, wrong, path, content: {
        **{"idx": f"r{i}", "question": q, "chosen": right, "rejected": wrong},
        **{"image": {"bytes": content, "path": path}, "image_path": "nowhere.jpg"},
    },
    "mm-rlhf.jsonl": lambda i, q, right, wrong, path, _: {
        **{"id": i // 2, "prompt": f"<image>\n{q}", "chosen": right, "rejected": wrong, "image": path, "video": None}
    },
    "trl.parquet": lambda i, q, right, wrong, _, content: {
        **{"prompt": [message("user", None, q)], "images": [{"bytes": content, "path": None}]},
        **{"chosen": [message("assistant", right)], "rejected": [message("assistant", wrong)]},
    },
    "trl with no prompt.jsonl": lambda i, q, right, wrong, path, _: {
        "chosen": [message("user", q, None), message("assistant", right)],
        "rejected": [message("user", q, None), message("assistant", wrong)],
        "images": [path],
    },
    "ms-swift.jsonl": lambda i, q, right, wrong, path, _: {
        "messages": [{"role": "user", "content": f"<image>{q}"}, {"role": "assistant", "content": right}],
        **{"rejected_response": wrong, "images": [path]},
    },
    "llama-factory.json": lambda i, q, right, wrong, path, _: {
        **{"conversations": [{"from": "human", "value": f"<image>{q}"}], "images": [path]},
        **{"chosen": {"from": "gpt", "value": right}, "rejected": {"from": "gpt", "value": wrong}},
    },
    "vlfeedback.parquet": lambda i, q, right, wrong, _, content: {
        **{"prompt": q, "image": {"bytes": content}},
        "completions": swapped(i, rated(right, "4", "N/A"), rated(wrong, "5", "2")),
    },
    "vlmevalkit.tsv": lambda i, q, right, wrong, _, content: {
        **{"index": i, "image": base64.b64encode(content).decode(), "question": q},
        **{"response": swapped(i, right, wrong), "answer": swapped(i, 0, 1), "category": "general"},
    },
    "vl-rewardbench.parquet": lambda i, q, right, wrong, _, content: {
        **{"id": ["RLAIF-V-1", "hallucination_pair-2", "RLHF-V-3", "mathverse_4", "mmmu_pro_5", "wildvision"][i]},
        **{"query": q, "response": swapped(i, right, wrong), "human_ranking": swapped(i, 0, 1), "image": content},
    },
    "mm-rewardbench.json": lambda i, q, right, wrong, path, _: {
        **{"ID": ["pairs_0", "memes_1", "mathvista_2", "EMMA_3", "seed_4", "seed_4"][i], "Text": q, "Image": path},
        **dict(zip(["Output1", "Output2"], swapped(i, right, wrong), strict=True)),
        **{"Better": f"Output{1 + i % 2}", "Category": ["safety", "reasoning", "vqa"][i // 2]},
    },
    "easy-r1.parquet": lambda i, q, right, wrong, _, content: {
        "problem": f"<image>\n\n[Question]\n{q}\n\n[Assistant 1's Answer]\n{wrong}\n\n[Assistant 2's Answer]\n{right}",
        **{"answer": "BA", "images": [{"bytes": content}]},
    },
}


def pairs(folder):
    """Rows 0 and 1 are red, 2 and 3 green, 4 and 5 blue."""
    for i, (right, wrong) in enumerate(permutations(COLOURS, 2)):
        Image.new("RGB", (32, 32), tuple((200 + i) * (c == right) for c in COLOURS)).save(file := io.BytesIO(), "PNG")
        (folder / f"{i}.png").write_bytes(file.getvalue())
        yield i, f"Patch {i}? Hint: {right[0]}", f"It is {right}.", f"It is {wrong}.", f"{i}.png", file.getvalue()


def write_layout(folder, name, change=lambda rows: rows):
    return write_rows(folder / name, change([LAYOUTS[name](*pair) for pair in pairs(folder)]))


def write_rows(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="") as file:
            table = csv.DictWriter(file, rows[0], delimiter="," if path.suffix == ".csv" else "\t")
            table.writeheader()
            table.writerows(rows)
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return path
