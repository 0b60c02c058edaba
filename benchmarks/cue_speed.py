"""What `border` and `capture` cost together, in bare eager passes over the same images.

Times are CPU seconds on one thread, from an empty cache. The pass over the unedited images, which
every audit makes anyway, is left out.
"""

import time

import torch
from audit_speed import MODEL, bare_pass

import cuecheck
from cuecheck.cues.border.probe import BorderProbe
from cuecheck.cues.capture.probe import CaptureProbe
from cuecheck.engine.loading import check_images
from cuecheck.probing.binding import bind

import common
import zoo


def measured(model, data):
    run = common.fresh_run()
    both = bind(model, check_images(data, False, run.cache, run.progress)[0], False)
    run.predict(both.model, both.data)
    before, began = bare_pass(both.model, both.data), time.process_time()
    with run.meter() as cost:
        for probe in (BorderProbe(), CaptureProbe()):
            probe.measure(both.model, both.data, run)
    seconds = time.process_time() - began
    bare = (before + bare_pass(both.model, both.data)) / 2
    return {"images": len(data), "forward_images": cost.forward_images, "passes": seconds / bare}


def main():
    torch.set_num_threads(1)
    photos = cuecheck.load_images(common.unpacked("imagenette_val") / "images")
    subjects = {"ResNet-18 at 224 px, on Imagenette": (cuecheck.load_model(MODEL, crop=1), photos)}
    for title, case in {
        "ResNet-18 at 128 px, no cue": zoo.Case("computers", "resnet18", "head"),
        "ResNet-18 at 128 px, a frame": zoo.Case("computers", "resnet18", "head", "frame"),
        "ResNet-18 at 128 px, noise": zoo.Case("computers", "resnet18", "head", "noise"),
        "ViT-tiny at 128 px, JPEG": zoo.Case("computers", "vit-tiny", "head", "jpeg"),
    }.items():
        subjects[title] = case.model(), cuecheck.load_images(case.manifest())
    rows = {}
    for title, (model, data) in subjects.items():
        rows[title] = measured(model, data)
        print(title, rows[title], flush=True)
    common.save("cue-speed", {"rows": rows})


if __name__ == "__main__":
    main()
