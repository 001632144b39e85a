"""Where a run writes and what it resumes from, checked before anything is created."""

import os

from megazero.config.flag import dashed, spelled
from megazero.config.paths import path_problem
from megazero.config.settings import Settings

_WRITTEN = ("save", "data_cache_path", "metrics_file", "tensorboard_dir", "wandb_save_dir")
_READ = ("load", "pretrained_checkpoint")
# The rules of wandb.Settings.
_LONGEST_PROJECT = 128
_NOT_IN_PROJECT = "/\\#?%:"


def check_paths(settings: Settings) -> None:
    for name in (*_WRITTEN, *_READ):
        path = settings[name]
        if not path or not (problem := path_problem(path)):
            continue
        if not os.path.lexists(path):
            settings.problems.append(f"{spelled((name, path))} {problem}")
        elif name in _WRITTEN:  # An earlier run took it literally, and must be able to go on.
            where = os.path.abspath(path)  # noqa: PTH100
            settings.notices.append(f"{dashed(name)} is taken literally, as {where} exists")


def check_wandb(settings: Settings) -> None:
    project, entity = settings["wandb_project"] or "", settings["wandb_entity"] or ""
    if forbidden := [character for character in _NOT_IN_PROJECT if character in project]:
        team, _, name = project.partition("/")
        of_team = forbidden == ["/"] and team and name and "/" not in name
        advice = f"--wandb-entity {team} --wandb-project {name}" if of_team else "another name"
        settings.problems.append(
            f"--wandb-project {project} has {' '.join(forbidden)}, and W&B takes none of "
            f"{' '.join(_NOT_IN_PROJECT)} in a project's name; use {advice}"
        )
    elif len(project) > _LONGEST_PROJECT:
        settings.problems.append(
            f"--wandb-project has {len(project)} characters, and W&B's limit is "
            f"{_LONGEST_PROJECT}; shorten it"
        )
    if "/" in entity:  # The client joins entity, project and run with it.
        settings.problems.append(
            f"--wandb-entity {entity} has a /; give the name of a team or a user alone"
        )
