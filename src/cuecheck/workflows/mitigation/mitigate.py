"""From a model and its data to remedied models, their audits, and the comparison."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from cuecheck.core.files import printable
from cuecheck.core.locks import locks_out_folder
from cuecheck.core.text import FILES
from cuecheck.data.domains import load_domains
from cuecheck.data.loading import Source
from cuecheck.engine.launch import launch
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.results.record import Mitigation
from cuecheck.workflows.audit import as_classifier
from cuecheck.workflows.compare import (
    Comparison,
    DomainComparison,
    compare_entries,
    save_comparison,
)
from cuecheck.workflows.mitigation.auditing import Auditor
from cuecheck.workflows.mitigation.expecting import expected
from cuecheck.workflows.mitigation.folder import claim
from cuecheck.workflows.mitigation.held_out_domains import refuse_other_splits, run_domains
from cuecheck.workflows.mitigation.plan import CONTROL, MitigationPlan
from cuecheck.workflows.mitigation.production import check_production
from cuecheck.workflows.mitigation.rows import Rows
from cuecheck.workflows.mitigation.splits import Splits, checked, find_splits
from cuecheck.workflows.mitigation.start import require_trainable, start_from
from cuecheck.workflows.mitigation.trainer import Trainer, announce
from cuecheck.workflows.saved import writable_by_first
from cuecheck.workflows.settings import as_list


def mitigate(
    model: Classifier | str | os.PathLike[str],
    train: Source,
    *,
    test: Source | None = None,
    val: Source | None = None,
    unlabelled: Source | None = None,
    labelled: Source | None = None,
    remedies: Sequence[str] | None = None,
    probes: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    allow: Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
    no_images: bool = False,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | None = None,
    processes: int = 1,
    skip_unreadable: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    leave_one_domain_out: bool = False,
    thorough: bool = False,
) -> Comparison | DomainComparison:
    """Train remedies beside plain training, compare them with `model`, and advise what to do next.

    `model` is left as it is. Bad input raises `InputError` before any training, and a remedy that
    fails is recorded. The options that are not listed here are those of `audit`.

    Args:
        train: The training images, or data with all of its splits.
        test: The images that every model is audited on. The default is the test split of `train`.
        val: The images to choose a model by. The default is the split of `train`, or 15% of it.
        unlabelled: Images from production. Any labels in them are ignored.
        labelled: Images from production with labels, such as a `to_label.csv` that is partly
            filled in. Every model trains on those.
        remedies: The remedies to train. The default is `auto`.
        settings: The values of `--set`, as in `{"train.epochs": 5}`.
        out: A folder for `report.html`, `comparison.json`, `models/NAME` and `audits/NAME`.
        leave_one_domain_out: Tests on each domain of `train` in turn. The result then has the
            fields of `domains.json`, and only probes that are named are run.
    """
    plan = MitigationPlan(
        remedies=as_list(remedies),
        probes=as_list(probes),
        settings=settings or {},
        allow=as_list(allow),
        out=None if out is None else Path(out).expanduser(),
        overwrite=overwrite,
        no_images=no_images,
        leave_one_domain_out=leave_one_domain_out,
        thorough=thorough,
    )
    return launch(
        partial(_load_and_mitigate, model, train, (test, val, unlabelled, labelled), plan),
        processes,
        keep_pixels=not no_images,
        seed=seed,
        device=device,
        precision=precision,
        batch_size=batch_size,
        quiet=quiet,
        skip_unreadable=skip_unreadable,
    )


def _load_and_mitigate(
    model: Any,
    train: Source,
    others: tuple[Source | None, Source | None, Source | None, Source | None],
    plan: MitigationPlan,
    run: Run,
) -> Comparison | DomainComparison:
    """What each process does for `mitigate`."""
    plan.out = writable_by_first(plan.out, run.world.leads)
    if plan.leave_one_domain_out:
        refuse_other_splits(*others)
        return run_domains(as_classifier(model), load_domains(train), plan, run)
    splits = find_splits(train, *others)
    return run_mitigation(as_classifier(model), splits, plan, run)


@torch.inference_mode(False)
@locks_out_folder("plan")
def run_mitigation(model: Classifier, splits: Splits, plan: MitigationPlan, run: Run) -> Comparison:
    """Checks the splits and the remedies, then trains, audits and compares them."""
    require_trainable(model)
    set_aside, splits = splits.val is None, checked(splits, run)
    trainer = Trainer(model, start_from(model, splits, plan.train, run), splits, plan, run)
    trainer.check_audit()
    left_out: list[str] = []
    names = trainer.runnable(list(plan.built), left_out)
    sets = splits.sets
    claim(plan, trainer.inputs(sets), model.files, [data.source for data in sets if data])
    sizes = (
        f"{len(splits.train):,} to train on, {len(splits.val or ()):,} to choose by, "
        f"{len(splits.test):,} to test on"
    )
    time = expected(trainer, names)
    announce(trainer, [sizes, *splits.notes], names, [*splits.warnings, *left_out], time)
    production = check_production(trainer)
    context = Mitigation(
        set_aside=set_aside,
        production=production,
        out=None if plan.out is None else printable(plan.out),
        command=None if plan.command is None else [printable(word) for word in plan.command],
        model=[printable(word) for word in plan.model_words],
    )
    # Only the first process has the folder, and all must return the same advice.
    rows = Rows(trainer, Auditor(trainer, run.world.lead("context", lambda: context)))
    rows.make(names)
    warnings = [w.partition(FILES)[0] if plan.no_images else w for w in splits.warnings]
    comparison = compare_entries(rows.entries, CONTROL, [*warnings, *left_out, *rows.warnings])
    comparison.untreated = rows.untreated
    if plan.out:
        save_comparison(comparison, plan.out)
    return comparison
