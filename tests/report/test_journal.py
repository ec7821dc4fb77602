import io

from ulprit.report.journal import GrowingFile


class WrittenMeanwhile(io.FileIO):
    """Its writer finishes a line just after the reader has met the end."""

    def _at_the_end(self):
        with io.FileIO(self.name, "r+") as file:
            file.write(b'{"slot": 0}\n{"slot": 1}\n')

    def readinto(self, buffer):
        if not (count := super().readinto(buffer)):
            self._at_the_end()
        return count

    def readall(self):
        data = super().readall()
        self._at_the_end()
        return data


def test_a_line_that_is_finished_during_a_read_is_neither_lost_nor_cut(tmp_path, monkeypatch):
    (path := tmp_path / "entries").write_bytes(b'{"slot": 0}\n{"sl')
    monkeypatch.setattr(type(path), "open", lambda self, mode: io.BufferedReader(WrittenMeanwhile(self)))
    lines = GrowingFile(path)
    assert lines.new_records() + lines.new_records() == [{"slot": 0}, {"slot": 1}]
