"""Turns a spec that names a training function into that function and its space. The driver runs none of its code."""

import re
import shlex
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from paceline.models.custom.code import Code
from paceline.models.errors import InputError, nearest, one_line
from paceline.search.checks.problem import versions
from paceline.search.checks.reading import MEMORY
from paceline.search.checks.script_settings import UNKNOWN, Script
from paceline.search.checks.user_process import Died, UserProcess
from paceline.search.spec.own_space import GROUP, OwnSpace, installed, own_space
from paceline.search.spec.study_spec import Range, SpecError, StudySpec
from paceline.search.storage.record import Origin
from paceline.search.worker.own.function import Function, examine

ITERATIONS = 100  # of a trainable that nothing else ends, as under Tune's ASHA
SAYS_DONE = r"""["']done["']|\bdone=|\bDONE\b|\x04done"""  # in source, or in a pickle


@dataclass(frozen=True)
class OwnProblem:
    space: OwnSpace
    function: Function
    notes: list[str]

    @classmethod
    def of(
        cls, spec: StudySpec, folder: Path, process: UserProcess | None, given: Function | None = None
    ) -> OwnProblem:
        """A relative path is looked for in `folder`, then in the working directory."""
        space = own_space(spec)
        space.check_baseline()
        with closing(process or UserProcess()) as process:  # which would go on holding whatever the script loads
            try:
                function = given or locate(str(spec.train), folder.absolute(), process)
                is_class = process.call(examine, function, bool(spec.params))
            except Died as error:
                raise InputError(f"train: cannot load {spec.train}: {error}") from None
        _check_direction(spec, script := Script(function))
        stop, notes = spec.stop, []
        if spec.params and not stop and (stop := _ending(spec, function, script, is_class)):
            reached = " or ".join(f"{name} {value:g}" for name, value in stop.items())
            notes.append(f"a trial is complete at {reached}; `stop` changes that")
        elif spec.params and not stop and _stops(script):
            notes.append("the script's own `stop` cannot be read; unless its trials end by themselves, set `stop`")
        notes += [
            f"params.{name} takes whole numbers; for fractions, write an end with a point, as {domain.low:.1f}"
            for name, domain in spec.params.items()
            if isinstance(domain, Range) and domain.whole and not domain.step and not given
        ]
        return cls(space, replace(function, stop=stop), notes)

    def origin(self) -> Origin:
        function = self.function
        return Origin(
            code=function.fingerprint, reading=None, notes=self.notes, folder=str(function.folder), versions=versions()
        )


def locate(name: str, folder: Path, process: UserProcess) -> Function:
    where, attribute, arguments = name, "", ""
    if found := re.fullmatch(r"(.+?):([\w.]+)(\s.*)?", name, re.DOTALL):
        where, attribute, arguments = found[1], found[2], found[3] or ""
    elif name.endswith(".py"):
        raise InputError(f"train: name the function too, as in {name}:objective")
    elif entry := next(iter(entry_points(group=GROUP, name=name)), None):
        where, attribute = entry.module, entry.attr or "objective"
    else:
        advice = (
            nearest(name, installed()) if installed() else "expected a file and a function, as in train.py:objective"
        )
        raise InputError(f"train: no function is installed as {name!r}; {advice}")
    if where in ("__main__", MEMORY):
        raise InputError(f"train: {attribute} was an object in Python; pass it, as in run(spec, train={attribute})")
    if where.endswith(".py"):
        files = [start / Path(where).expanduser() for start in (folder, Path.cwd())]
        if not (file := next(filter(Path.is_file, files), None)):
            raise InputError(f"train: there is no file {files[0]}")
        code = Code.of_file(file, folder)
    else:
        code = process.call(_code_of_module, where, folder if found else None)
    try:
        split = tuple(shlex.split(arguments))
    except ValueError as error:
        raise InputError(f"train: cannot read the arguments in {name!r}: {error}") from None
    return Function(name, folder, code.fingerprint, code.module, attribute, code.files, code.root, split)


def _code_of_module(name: str, folder: Path | None) -> Code:
    try:
        return Code.of_module(name, folder)
    except Exception as error:
        raise InputError(f"train: cannot load {name}: {one_line(error)}") from None


def _check_direction(spec: StudySpec, script: Script) -> None:
    """A spec that forgets `maximize` would crown the worst trial."""
    calls = {"create_study", "TuneConfig", "run", "ASHAScheduler", "AsyncHyperBandScheduler"}
    said = {
        tuple(str(word).startswith("max") for word in (words if isinstance(words, list | tuple) else [words]))
        for words in script.settings(calls, {"direction", "directions", "mode"})
        if words is not UNKNOWN
    }
    if "maximize" not in spec.model_fields_set and len(said) == 1 and len(theirs := said.pop()) == len(spec.objective):
        wanted = [name for name, more in zip(spec.objective, theirs, strict=True) if more]
        if set(wanted) - set(spec.maximize):
            cause = f"the script maximises its objective, and the spec does not; add `maximize: [{', '.join(wanted)}]`"
            raise SpecError(("maximize", f"{cause}, or `maximize: []` if less is better"))


def _stops(script: Script) -> list[Any]:
    return [stop for stop in script.settings({"RunConfig", "run"}, {"stop"}) if stop]


def _ending(spec: StudySpec, function: Function, script: Script, is_class: bool) -> dict[str, float]:
    """Many trainables go on until Tune stops them."""
    if len(stops := _stops(script)) == 1 and isinstance(stops[0], dict):
        return stops[0]
    schedulers = {"ASHAScheduler", "AsyncHyperBandScheduler", "HyperBandScheduler"}
    longest, units = script.settings(schedulers, {"max_t"}), {*script.settings(schedulers, {"time_attr"})}
    if len(longest) == 1 and len(units) <= 1 and UNKNOWN not in (*longest, *units):
        return {next(iter(units), "training_iteration"): longest[0]}
    if (is_class or script.reports_for_ever()) and not function.mentions(SAYS_DONE):
        epochs = spec.params.get("epochs")
        return {"training_iteration": epochs if isinstance(epochs, int) else ITERATIONS}
    return {}
