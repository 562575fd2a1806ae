"""The policies that the panel has: those kept with the store, and those that were opened by name or path."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workbench.fitting.public import PublicFittedPolicy, PublicPolicy, load_policy
from workbench.formats.document import existing_file
from workbench.model.errors import InputError, StoreError, WorkbenchError
from workbench.model.reading import BASELINE
from workbench.policies.loading import BUNDLED, read_unbound
from workbench.policies.policy import collecting_warnings
from workbench.policies.policy_set import fitted_in, kinds_text
from workbench.policies.rules.tile_rules import profile_files
from workbench.results.output import write_files
from workbench.results.recordings import menu_labels
from workbench.tuning.scores import Scores
from workbench.widgets.state.basics import Call, Option, Stamp, Variable, stamp
from workbench.widgets.state.sources import Part
from workbench.widgets.state.workspace import Workspace, file_name


@dataclass(eq=False)
class PolicyEntry:
    name: str
    source: str
    """What `load_policy` takes to give it."""
    stamp: Stamp
    policy: PublicPolicy | None = None
    error: str = ""
    """Why it cannot be read."""
    _scores: dict[tuple[Part, "PolicyEntry | str"], Scores | str] = field(default_factory=dict)

    @property
    def fitted(self) -> PublicFittedPolicy | None:
        return self.policy if isinstance(self.policy, PublicFittedPolicy) else None

    def mismatch(self, part: Part | None) -> str:
        """Why it cannot be scored on these results, or nothing."""
        if self.error or part is None or not part.timed:
            return self.error or "These results have no times to score it on."
        kinds = [each.scope.spec for each in fitted_in(self.policy)] if self.policy else []
        if self.policy and kinds and part.spec not in kinds:
            return f"It covers {kinds_text(self.policy)}, and these results are {part.spec}."
        return ""

    def scoring(self, part: Part, rival: "PolicyEntry | str") -> Call:
        baseline = rival if isinstance(rival, str) else Variable("rival", rival.policy)
        return Call("score_policies", Variable("policy", self.policy), part.variable(), baseline=baseline)

    def scores(self, part: Part | None, rival: "PolicyEntry | str") -> Scores | str:
        """Its scores, or why it has none. Only those on the results last asked for are remembered."""
        if part is None or self.mismatch(part):
            return self.mismatch(part)
        if (found := self._scores.get((part, rival))) is None:
            with collecting_warnings(said := list[str]()):
                try:
                    found = self.scoring(part, rival).run()
                except WorkbenchError as error:
                    found = str(error)
            if isinstance(found, Scores):
                found = replace(found, notes=list(dict.fromkeys([*said, *found.notes])))
            self._scores = {key: x for key, x in self._scores.items() if key[0] is part} | {
                (part, rival): found
            }
        return found


class Policies:
    """The list follows the workspace, so a fit in one panel appears in the others."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._entries: dict[str, PolicyEntry] = {}

    def stamps(self) -> dict[str, Stamp]:
        """Each policy's source, the oldest first, with a value that changes when its file does."""
        files = {str(path): stamp(path) for path in self._workspace.policies.glob("*.json")}
        opened = {str(each): _stamp_of(str(each)) for each in self._workspace.kept("opened", list)}
        return opened | dict(sorted(files.items(), key=lambda pair: pair[1] or (0, 0)))

    def entries(self) -> list[PolicyEntry]:
        known, found = self._entries, {}
        for source, now in self.stamps().items():
            found[source] = (
                known[source] if source in known and known[source].stamp == now else self._read(source)
            )
        self._entries = found
        return list(found.values())

    def add_fit(self, policy: PublicPolicy, name: str) -> str:
        """Keeps a policy with the store, and returns its source."""
        return str(policy.export(self._workspace.new_policy_path(name), "json")[0])

    def add_file(self, name: str, content: bytes) -> str:
        """Keeps an uploaded policy file or vLLM config with the store, and returns its source."""
        name = Path(file_name(name)).stem
        load_policy(self._workspace.keep_upload(f"{name}.json", content))  # A bad file is refused here.
        same = self._workspace.policies / f"{name}.json"
        if same.is_file() and same.read_bytes() == content:
            return str(same)
        return str(write_files({self._workspace.new_policy_path(name): content}, force=False)[0])

    def add_source(self, source: str, part: Part | None) -> str:
        """Lists anything that `load_policy` takes by name. "bundled" means the one that suits the results."""
        if not (source := source.strip()):
            raise InputError("give a policy's path or name")
        if source == BUNDLED:
            source = f"{BUNDLED}:{read_unbound(source, **(_wanted(part) if part else {})).name}"
        elif Path(source.partition(":")[0]).expanduser().exists():
            source = str(Path(source).expanduser().absolute())
        load_policy(source)
        self._workspace.keep(opened=list(dict.fromkeys([*self._workspace.kept("opened", list), source])))
        return source

    def remove(self, source: str) -> None:
        """Takes a policy off the list. One that was kept with the store moves to the folder `removed`."""
        self._workspace.keep(opened=[each for each in self._workspace.kept("opened", list) if each != source])
        if (path := Path(source)).parent == self._workspace.policies:
            try:
                (folder := path.parent / "removed").mkdir(exist_ok=True)
                path.replace(folder / f"{path.stem}-{path.stat().st_mtime_ns}.json")
            except OSError as error:
                raise StoreError(f"cannot remove {path}: {error.strerror}") from None

    def _read(self, source: str) -> PolicyEntry:
        path = Path(source)
        entry = PolicyEntry(
            path.stem if path.parent == self._workspace.policies else path.name, source, _stamp_of(source)
        )
        try:
            policy: Any = load_policy(source)
            entry.policy = replace(policy, name=entry.name)
        except WorkbenchError as error:
            entry.error = str(error)
        return entry


def _wanted(part: Part) -> dict[str, Any]:
    """What chooses the bundled policy for these results."""
    kind = {"dtype": part.spec.dtype, "layout": part.spec.layout, "grouped": part.spec.grouped}
    return part.setting | kind | {"families": set(part.results.df["family"])}


def built_in_policies() -> list[Option]:
    """What the Open menu offers. No policy is read for it."""
    options = [Option(label, name, "Bundled policies") for name, label in menu_labels(f"{BUNDLED}:").items()]
    return options + [Option(name, name, "Tile rules") for name in profile_files()]


def rivals(entries: list[PolicyEntry], part: Part | None) -> list[Option]:
    """The baselines to score against, or to fit against."""
    own = [Option(entry.name, entry.source) for entry in entries if not entry.mismatch(part)]
    return [Option(BASELINE, BASELINE), *own]


def _stamp_of(source: str) -> Stamp:
    path = existing_file(source) or existing_file(source.rpartition(":")[0])
    return stamp(path) if path else None
