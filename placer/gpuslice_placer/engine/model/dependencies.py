"""The rules of `after` and `after_any`: when a dependency is settled, and what that means for the grant that has it."""

from gpuslice_placer.engine.model.records import Dependency, Grant, Hold, Reason, replace
from gpuslice_placer.engine.model.sweep import Sweep
from gpuslice_shared.base.units import some

AFTER = "after"  # The code of the hold while a grant waits for its dependencies, and of its refusal if one fails.
_MAX_NAMED = 3

Predecessor = Grant | Sweep  # What a grant can depend on.


def dependency_on(predecessor: Predecessor, *, needs_success: bool) -> Dependency:
    """Return a dependency that is bound to the predecessor's id, with its result if that is known already."""
    is_sweep = isinstance(predecessor, Sweep)
    return settled(Dependency(predecessor.id, predecessor.name, needs_success, is_sweep), predecessor)


def settled(dependency: Dependency, predecessor: Predecessor | None) -> Dependency:
    """Return the dependency with the result that the predecessor's record gives it, or as it is if that is still open.

    None stands for a predecessor of which no record is left. A sweep has failed as soon as one of its jobs has.
    """
    label = _label(dependency)
    if predecessor is None:
        return replace(dependency, result="lost", cause=f"the placer has no record of how {label} ended")
    if isinstance(predecessor, Sweep):
        if predecessor.live and (predecessor.can_succeed or not dependency.needs_success):
            return dependency
        if predecessor.can_succeed:
            return replace(dependency, result="succeeded")
        counts = [f"{count:,} {result}" for result, count in predecessor.results.items() if result != "succeeded"]
        return replace(dependency, result="failed", cause=f"{label} has jobs that did not ({', '.join(counts)})")
    if predecessor.live:
        return dependency
    if predecessor.result == "succeeded":
        return replace(dependency, result="succeeded")
    if earlier := _failed(predecessor):
        cause = earlier.cause  # All the way down a chain, users are told of the job that really failed.
    elif predecessor.state == "refused":
        cause = f"{label} was refused"
    else:
        cause = f"{label} ended as {predecessor.result}"
    return replace(dependency, result=predecessor.result, cause=cause)


def refusal(grant: Grant) -> Reason | None:
    """Return why the grant can never start, if a dependency that had to succeed has not."""
    failed = _failed(grant)
    return Reason(AFTER, f"It needed {_label(failed)} to succeed, but {failed.cause}.") if failed else None


def hold(grant: Grant) -> Hold | None:
    """Return the hold that names the grant's open dependencies, or None if it has none."""
    return Hold(AFTER, f"It waits {awaited(grant)}.") if open_dependencies(grant) else None


def awaited(grant: Grant) -> str:
    """Return the grant's open dependencies in words, such as "for prep to succeed"."""
    parts = []
    for needs_success, verb in ((True, "succeed"), (False, "end")):
        labels = [_label(each) for each in open_dependencies(grant) if each.needs_success == needs_success]
        if labels:
            parts.append(f"for {some(labels, _MAX_NAMED)} to {verb}")
    return ", and ".join(parts)


def open_dependencies(grant: Grant) -> list[Dependency]:
    """Return the dependencies for which the grant still waits."""
    return [each for each in grant.dependencies if each.result is None]


def _failed(grant: Grant) -> Dependency | None:
    return next((each for each in grant.dependencies if each.needs_success and each.cause), None)


def _label(dependency: Dependency) -> str:
    return f"the sweep {dependency.name}" if dependency.is_sweep else dependency.name
