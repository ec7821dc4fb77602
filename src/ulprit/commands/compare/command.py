"""From the command line of `ulprit compare` to its report."""

from __future__ import annotations

import io
import itertools
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from ulprit.commands.compare.differences import difference
from ulprit.commands.compare.judging import by_a_reference, by_its_op
from ulprit.commands.compare.operations import Given, operation_named
from ulprit.commands.compare.reading import DamagedError
from ulprit.commands.compare.spelling import Library, Spelled, parse
from ulprit.diagnosis.first_look import looked_at
from ulprit.errors import UsageError
from ulprit.numerics.formats import Array, is_float
from ulprit.report.environment import describe_host
from ulprit.report.findings import Where
from ulprit.report.folder import Folder
from ulprit.report.ledger import Ledger
from ulprit.report.recording import record
from ulprit.report.sections import Section
from ulprit.report.text import plural
from ulprit.rules.call import described
from ulprit.verdicts import Verdict

MOST_ROWS = 20  # chosen: of a table, to fit a screen
FOR_A_VERDICT = (
    "Results alone cannot say which is right, or whether the difference is rounding. "
    "For a verdict, add the inputs with --input, and --op or --reference."
)


def compare(
    results: Sequence[str],
    op: str | None,
    reference: str | None,
    inputs: Sequence[str],
    axis: int | None,
    folder: Folder,
) -> Ledger:
    if op and reference:
        raise UsageError("give --op or --reference, not both.")
    if inputs and not (op or reference):
        raise UsageError("--input needs --op or --reference, to say what was computed from it.")
    library, subjects, ledger = Library(), [parse(each) for each in dict.fromkeys(results)], Ledger()
    ledger.note_environment({"devices": {}, **describe_host()})
    if op is None and reference is None:
        _describe(library, [parse(each) for each in results], ledger)
        return ledger
    name = operation_named(op, len(inputs)) if op is not None else (reference or "").rpartition(":")[2]
    function = None if reference is None else _function_named(reference)
    arrays = [array for each in inputs for array in library.arrays(parse(each))]
    saved = [library.arrays(each) for each in subjects]
    table, verdicts, lacks_a_witness = [["result", "verdict", ""]], {}, False
    for subject, own in zip(subjects, saved, strict=True):
        given = Given(arrays, own, axis, subject.is_from_matlab)
        found = (
            by_its_op(name, given, subject.text) if function is None else by_a_reference(function, given, subject.text)
        )
        problems, origin = found.judgement.problems, (name, subject.text, Where(str(subject.path), 0))
        evidence = [*found.evidence, *(line for each in problems for line in each.evidence)]
        details: dict[str, Any] = {"subject": subject.text, "inputs": described(arrays), "evidence": evidence}
        record(ledger, origin, found.judgement, looked_at, "rule" if function is None else "function", **details)
        verdicts[subject.text] = found.judgement.verdict
        remarks = filter(None, [found.convention, *(each.summary for each in problems[:1])])
        table.append([subject.text, found.judgement.verdict, "; ".join(remarks)])
        lacks_a_witness |= found.has_a_witness and found.judgement.verdict is Verdict.UNCHECKED
    notes = ["Indices count from 0, so add 1 for MATLAB's."] * (
        subjects[0].is_from_matlab and Verdict.BUG in verdicts.values()
    )
    notes += _write_a_witness(name, arrays, folder, subjects[0].is_from_matlab, ledger) if lacks_a_witness else []
    ledger.sections.append(Section("Results", notes, table))
    ledger.answer.headline, ledger.answer.subjects = _answer(verdicts), verdicts
    return ledger


def files_named(arrays: Sequence[str], reference: str | None) -> list[Path]:
    return [*(parse(each).path for each in arrays), *([Path(reference.rpartition(":")[0])] if reference else [])]


def _answer(verdicts: dict[str, Verdict]) -> str:
    words = {
        Verdict.BUG: "BUG in {}.",
        Verdict.IMPRECISE: "Precision is lost in {}.",
        Verdict.UNCHECKED: "No verdict on {}.",
        Verdict.ROUNDING: "Right but for rounding: {}.",
        Verdict.EXACT: "Exact: {}.",
    }
    groups = {verdict: [name for name, own in verdicts.items() if own is verdict] for verdict in words}
    return " ".join(words[verdict].format(", ".join(names)) for verdict, names in groups.items() if names)


def _function_named(text: str) -> Callable[..., Any]:
    file, _, name = text.rpartition(":")
    if not file or not Path(file).is_file():
        raise UsageError(f"--reference takes FILE.py:FUNCTION, and there is no file {file or text}.")
    try:
        names = runpy.run_path(file)
    except Exception as error:
        raise UsageError(f"cannot load {file}: {type(error).__name__}: {error}") from None
    if not callable(function := names.get(name)):
        raise UsageError(f"{file} has no function named {name}.")
    return function  # type: ignore[no-any-return]


def _write_a_witness(
    op: str, inputs: Sequence[Array], folder: Folder, is_for_matlab: bool, ledger: Ledger
) -> list[str]:
    ending, draws, contents = "mat" if is_for_matlab else "npz", np.random.default_rng(0), io.BytesIO()
    names = (f"witness{f'_{number}' * (number > 1)}.{ending}" for number in itertools.count(1))
    file = folder.shown_as / next(filter(folder.is_free, names))
    signs: Any = {
        name: np.asarray(draws.integers(2, size=each.shape, dtype=np.int8) * 2 - 1, each.dtype)
        if is_float(each)
        else each
        for name, each in zip("AB", inputs, strict=False)
    }
    scipy.io.savemat(contents, signs) if is_for_matlab else np.savez(contents, **signs)
    folder.write(file.name, contents.getvalue())
    ledger.answer.witness = file.name
    return [
        f"{file} has inputs of ±1, on which no rounding occurs, so a result from them is plainly right or wrong.",
        f"Compute the same from its {' and '.join(signs)} on your device, save that, and run:",
        f"ulprit compare RESULT --op {op}" + "".join(f" --input {file}:{name}" for name in signs),
    ]


def _describe(library: Library, subjects: list[Spelled], ledger: Ledger) -> None:
    if len(subjects) < 2:
        raise UsageError("give two results, or one with --op or --reference and its --input.")
    first, answers = subjects[0], []
    for other in subjects[1:]:
        title = f"{first.text} against {other.text}"
        if first.name is other.name is None and max(len(library.contents(each.path)) for each in (first, other)) > 1:
            answer, section = _whole_files(library, first.path, other.path, title)
        else:
            one, two = library.arrays(first)[0], library.arrays(other)[0]
            if (found := difference(one, two)) is None:
                raise UsageError(f"the shapes do not match: {title} is {' against '.join(described([one, two]))}.")
            answer, section = (
                str(found),
                Section(title, [f"{str(found).capitalize()}.".replace("nan", "NaN"), *found.lines]),
            )
        answers.append(answer)
        ledger.sections.append(section)
    ledger.sections.append(Section("No verdict", [FOR_A_VERDICT]))
    ledger.answer.headline = (
        f"{answers[0] if len(answers) == 1 else f'{len(subjects)} results compared'}. No verdict without the inputs."
    )


def _whole_files(library: Library, first: Path, second: Path, title: str) -> tuple[str, Section]:
    names = [list(library.contents(each)) for each in (first, second)]
    shared, found, lines = [name for name in names[0] if name in library.contents(second)], {}, []
    if not shared:
        raise UsageError(
            f"{first} and {second} have no name in common. Name two arrays, as in {first}:{(names[0] or ['NAME'])[0]}."
        )
    for name in shared:
        try:
            one, two = library.array(first, name), library.array(second, name)
        except DamagedError:
            raise
        except UsageError as error:
            lines.append(f"Left out: {error}")
            continue
        if (own := difference(one, two)) is None:
            lines.append(f"{name} has other shapes: {' against '.join(described([one, two]))}.")
        elif own.differing:
            found[name] = own
    equal, worst = len(shared) - len(found) - len(lines), sorted(found, key=lambda name: -found[name].size)
    for path, own_names in zip((first, second), names, strict=True):
        if alone := list(itertools.filterfalse(set(shared).__contains__, own_names)):
            lines.append(f"Only in {path}: {', '.join(alone[:MOST_ROWS])}{', ...' * (len(alone) > MOST_ROWS)}")
    lines += [f"{len(worst) - MOST_ROWS:,} more differ by less."] * (len(worst) > MOST_ROWS)
    lines += [f"{name}: {line}" for name in worst[:1] for line in found[name].lines]
    table = [["array", "difference"], *([name, str(found[name])] for name in worst[:MOST_ROWS])] * bool(worst)
    answer = f"{equal:,} of {plural(len(shared), 'array')} with the same name are equal" + "".join(
        f", and {name} differs most" for name in worst[:1]
    )
    return answer, Section(title, lines, table)
