"""`--sample`: a seeded order of the input's rows, kept on disk, and the first N of it."""

import hashlib
from collections.abc import Iterator
from contextlib import closing

from forge.core.formats import RowFile
from forge.core.values import canonical_json
from forge.store.scratch import Occurrences, scratch_db


class Sample:
    """A row's rank goes by its key alone, so a larger sample contains a smaller one, in any input order."""

    def __init__(self, whole: RowFile, key: str | None, seed: int, size: int | None) -> None:
        """Without `size` it takes every row, and only gives them an order."""
        self.whole = whole
        self.seed = seed
        self._db = scratch_db(
            "CREATE TABLE ranked (number INTEGER PRIMARY KEY, rank)",
            "CREATE TABLE drawn (turn INTEGER PRIMARY KEY, number)",
            "CREATE TABLE chosen (number INTEGER PRIMARY KEY, turn, position)",
        )
        try:
            self.of_rows = self._db.executemany("INSERT INTO ranked VALUES (?, ?)", self._ranks(key)).rowcount
            self.size = min(size or self.of_rows, self.of_rows)
            self._db.execute(
                "INSERT INTO drawn (number) SELECT number FROM ranked ORDER BY rank, number LIMIT ?",
                (self.size,),
            )
            self._db.execute(
                "INSERT INTO chosen"
                " SELECT number, turn - 1, row_number() OVER (ORDER BY number) - 1 FROM drawn"
            )
        except BaseException:
            self.close()
            raise

    def _ranks(self, key: str | None) -> Iterator[tuple[int, bytes]]:
        with closing(Occurrences()) as occurrences:
            for number, row in enumerate(self.whole, 1):
                value = row.get(key) if key else None
                # A key is hashed as text, so that a CSV file and its JSONL twin give the same sample.
                name = canonical_json(
                    row if value in (None, "") else str(value) if type(value) is int else value
                )
                mark = hashlib.sha256(b"%d %b" % (self.seed, name)).digest()[:16]
                # Equal rows are drawn apart: side by side they would not be a random sample.
                nth = occurrences.count(mark)
                yield number, mark if nth == 1 else hashlib.sha256(b"%d %b" % (nth, mark)).digest()[:16]

    def chosen[T](self, of_each_row: Iterator[T]) -> Iterator[tuple[int, T]]:
        """Of one thing for each input row, those in the sample, each with its turn in the draw."""
        numbered = enumerate(of_each_row, 1)
        for wanted, turn in self._db.execute("SELECT number, turn FROM chosen ORDER BY number"):
            yield turn, next(thing for number, thing in numbered if number == wanted)

    def position(self, number: int) -> int:
        """How many of the sample's rows precede the input's row `number`; -1 if that row is not in it."""
        found = self._db.execute("SELECT position FROM chosen WHERE number = ?", (number,)).fetchone()
        return found[0] if found else -1

    def write(self, rows: RowFile) -> None:
        with self.whole.path.open("rb") as lines, rows.path.open("wb") as copy:
            copy.writelines(line for _, line in self.chosen(lines))

    def close(self) -> None:
        self._db.close()
