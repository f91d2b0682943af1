"""How reshaping's time and memory grow with the rows, and how many near-duplicates the index misses."""

import argparse
import json
import random
import sys
import time
from contextlib import closing

import numpy as np
from bench import empty_folder, time_process
from table import markdown, verdict

from forge.runs.near_duplicates import NearDuplicates

KEYS = {"unique": "unique: text", "sort": "sort: size", "group_by": "group_by: team"}
PIPELINE = """
input: {path: rows.jsonl, %s}
steps: {seen: {value: "%s"}}
output: out.jsonl
"""
SIZE, SIMILAR = 384, 0.9


def reshaping_lines(most: int) -> list[list[str]]:
    runs = {}
    for rows in (most // 10, most):
        with empty_folder() as folder:
            draw = random.Random(0).randrange
            with (folder / "rows.jsonl").open("w") as file:
                for number in range(rows):
                    text = f"Order {draw(rows)} came a week late and the box was damaged."
                    row = {"id": number, "team": draw(rows // 10), "size": draw(10**6), "text": text}
                    file.write(json.dumps(row) + "\n")
            for key, keys in KEYS.items():
                step = "rows | length" if key == "group_by" else "id"
                (folder / "job.yaml").write_text(PIPELINE % (keys, step))
                runs[key, rows] = time_process([sys.executable, "-m", "forge", "run", "job.yaml"], folder, {})
    lines = []
    for key in KEYS:
        small, large = runs[key, most // 10], runs[key, most]
        growth, megabytes = large.seconds / small.seconds, large.peak_bytes / 1e6
        figure = f"{large.seconds:.1f} s, {growth:.1f}x the time of {most // 10:,}"
        lines.append([f"{key} on {most:,} rows", figure, verdict(growth, 12, "x")])
        lines.append([f"Peak memory, {key}", f"{megabytes:.0f} MB", verdict(megabytes, 200, " MB")])
    return lines


def unit(vectors: np.ndarray) -> np.ndarray:
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def topical_vectors(count: int) -> np.ndarray:
    """About 100 to a topic. One in five is a copy of another, at a cosine from 0.85 to 1, in any order."""
    rng, copies = np.random.default_rng(0), count // 5

    def directions(count: int) -> np.ndarray:
        return unit(rng.standard_normal((count, SIZE), np.float32))

    topics = directions(count // 100)
    originals = unit(topics[rng.integers(len(topics), size=count - copies)] + directions(count - copies))
    cosines = rng.uniform(0.85, 1, (copies, 1))
    near = originals[rng.integers(len(originals), size=copies)] * cosines
    near += directions(copies) * np.sqrt(1 - cosines**2)
    return rng.permutation(np.vstack([originals, unit(near)]))


def kept_of(vectors: np.ndarray) -> tuple[np.ndarray, float]:
    started = time.perf_counter()
    with closing(NearDuplicates(SIMILAR)) as index:
        is_kept = [kept for _, kept in index.judged((None, index.checked(each.tolist())) for each in vectors)]
    return np.array(is_kept), time.perf_counter() - started


def missed_share(vectors: np.ndarray, is_kept: np.ndarray) -> float:
    """Of the rows that an exact search finds close to an earlier kept one, those that were kept too."""
    kept, before = vectors[is_kept], np.cumsum(is_kept) - is_kept
    is_close = np.zeros(len(vectors), bool)
    for start in range(0, len(vectors), 500):
        block = slice(start, start + 500)
        rows, others = np.nonzero(vectors[block] @ kept[: before[block][-1]].T >= SIMILAR)
        is_close[start + rows[others < before[block][rows]]] = True
    return float((is_close & is_kept).sum() / is_close.sum())


def near_duplicate_lines(most: int) -> list[list[str]]:
    _, half = kept_of(topical_vectors(most // 2))
    is_kept, seconds = kept_of(vectors := topical_vectors(most))
    missed, growth = 100 * missed_share(vectors, is_kept), seconds / half
    figure = f"{seconds:.1f} s, {growth:.1f}x the time of {most // 2:,}"
    return [
        # Twice the rows take 2x in linear time, and 4x in an exact search.
        [f"Near-duplicates among {most:,} vectors", figure, verdict(growth, 2.7, "x")],
        ["Near-duplicates missed", f"{missed:.2f}% ({(~is_kept).sum():,} found)", verdict(missed, 1, "%")],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="0 leaves reshaping out")
    parser.add_argument("--vectors", type=int, default=100_000, help="0 leaves near-duplicates out")
    options = parser.parse_args()
    lines = [["Work", "Result", "Target"]]
    lines += reshaping_lines(options.rows) if options.rows else []
    lines += near_duplicate_lines(options.vectors) if options.vectors else []
    print(markdown(lines))


if __name__ == "__main__":
    main()
