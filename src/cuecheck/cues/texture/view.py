"""The saved details of the probes of shape and texture, and their findings in words."""

from typing import Any, ClassVar

import numpy as np
from pydantic import BaseModel, Field

from cuecheck.core.text import counted
from cuecheck.report.numbers import Titles, percent, rate
from cuecheck.report.pictures import heat_picture, picture
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.results.views import Compared, CueView, Preference, Sentences

# Shape bias on Geirhos' stimuli, worked out from the decisions that the authors published. Geirhos
# et al., "ImageNet-trained CNNs are biased towards texture", 2019. The networks' decisions predate
# the rule of averaging within a category, under which the ResNet-50 scores 21.4%.
OVERALL = {
    "People": 0.9587,
    "ResNet-50 on Stylized ImageNet": 0.8061,
    "AlexNet": 0.4294,
    "GoogLeNet": 0.3119,
    "ResNet-50": 0.2207,
    "VGG-16": 0.1722,
}

# People, ResNet-50 on Stylized ImageNet, ResNet-50.
BY_SHAPE = {
    "airplane": (0.89, 0.40, 0.00),
    "bear": (0.93, 0.79, 0.05),
    "bicycle": (1.00, 0.88, 0.19),
    "bird": (0.97, 0.91, 0.02),
    "boat": (0.87, 0.46, 0.13),
    "bottle": (0.99, 0.88, 0.56),
    "car": (0.97, 0.68, 0.41),
    "cat": (0.96, 0.82, 0.05),
    "chair": (0.99, 0.88, 0.09),
    "clock": (1.00, 0.97, 0.71),
    "dog": (0.94, 0.91, 0.20),
    "elephant": (0.96, 0.86, 0.05),
    "keyboard": (0.94, 0.45, 0.12),
    "knife": (0.89, 0.36, 0.00),
    "oven": (0.97, 0.92, 0.13),
    "truck": (0.98, 0.89, 0.39),
}


class CueConflictDetails(BaseModel):
    conflicts: int = Field(description="The number of images whose shape and texture disagree.")
    shape_answers: int = Field(description="Those for which the model named the shape's class.")
    texture_answers: int = Field(description="Those for which it named the texture's class.")
    geirhos: bool = Field(description="Whether the images are the stimuli of Geirhos et al.")
    same_generator: bool = Field(
        default=False, description="Whether the model was trained on images stylised like these."
    )


class TextureDetails(BaseModel):
    conditions: list[str] = Field(description="The edits under which accuracy was measured.")


class PatchesDetails(BaseModel):
    patch: int = Field(description="The side of the BagNet's patches, in pixels.")
    step: int = Field(description="The distance between the patches of a heat map, in pixels.")
    stride: int = Field(description="The distance between the patches that the model averages.")


class ShapeDimensionsDetails(BaseModel):
    """The three counts are None if the features were the same for every image."""

    features: int = Field(description="The number of features that the last layer reads.")
    images: int = Field(description="The number of images that were redrawn.")
    textures: int = Field(description="The number of textures that each was given.")
    shape_dimensions: int | None = Field(description="The features that respond to shape.")
    texture_dimensions: int | None = Field(description="The features that respond to texture.")
    residual_dimensions: int | None = Field(description="The remaining features.")


class CueConflictView(CueView[CueConflictDetails]):
    details = CueConflictDetails
    position = 14
    compared: ClassVar = {
        "shape_bias": Compared(
            "shape bias",
            "Shape answers over shape and texture answers.",
            judged=False,
            preference=Preference(
                noun="bias",
                higher="shape",
                lower="texture",
                definition="Shape bias is how often a model goes by shape when shape and texture "
                "disagree.",
                trained_on_edit="That model trained on images restyled like the test's, which "
                "flatters it.",
            ),
        )
    }

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        bias, details = result.estimates["shape_bias"], self.read(result)
        if bias.value is None:
            return (
                "Whether the model prefers shape or texture could not be measured.",
                "It never answered with the class of either the shape or the texture.",
            )
        return (
            f"Where shape and texture disagree, the model goes by shape {rate(bias, 1)} of the "
            "time.",
            f"It saw {counted(details.conflicts, 'image')} with the shape of one class and the "
            f"texture of another. It named the shape in {details.shape_answers:,} and the "
            f"texture in {details.texture_answers:,}. This shape bias leaves out all other "
            "answers." + (" People have a shape bias of 96%." if details.geirhos else ""),
        )

    def section(self, audit: AuditRecord, result: ProbeResult) -> dict[str, Any]:
        ranked = sorted(
            result.classes.items(), key=lambda c: -(c[1].estimates["shape_bias"].value or 0)
        )
        return {"ranked": ranked, "published": {"OVERALL": OVERALL, "BY_SHAPE": BY_SHAPE}}

    def trained_on_edit(self, result: ProbeResult) -> bool:
        return self.read(result).same_generator


class TextureView(CueView[TextureDetails]):
    details = TextureDetails

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        kept = {
            name: result.estimates[f"{name}_kept"].value for name in self.read(result).conditions
        }
        if kept["edges"] is None:
            return "Texture cannot be measured.", "The model gets no image right, even unchanged."
        subject = audit.subject
        choices = len(subject.classes) if subject.only_present_classes else subject.model.outputs
        guessing = 1 / choices / (result.estimates["clean_accuracy"].value or 1)
        size = _sample_size(audit, result)
        sample = size and counted(size, "image")
        outline = f" On silhouettes it keeps {percent(kept.get('silhouette'))}."
        return (
            f"The model keeps {percent(kept['shuffle_4'])} of its accuracy when it sees texture "
            f"without shape, and {percent(kept['edges'])} when it sees outlines without texture.",
            "To hide shape, each image was cut into 4×4 tiles, which were shuffled. To hide "
            "texture, it was reduced to a drawing of its edges. For comparison, the model keeps "
            f"{percent(kept['control'])} when it sees only the colours, and guessing would keep "
            f"{percent(guessing)}.{outline * ('silhouette' in kept)}"
            + (f" These figures were measured on a sample of {sample}." if sample else ""),
        )

    def section(self, audit: AuditRecord, result: ProbeResult) -> dict[str, Any]:
        return {"sample": _sample_size(audit, result)}


class PatchesView(CueView[PatchesDetails]):
    details = PatchesDetails

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        found, side = result.estimates, self.read(result).patch
        return (
            f"From one patch of {side} × {side} pixels, accuracy is "
            f"{rate(found['patch_accuracy'])}.",
            "From the whole image, where the model averages over all patches, accuracy is "
            f"{percent(found['clean_accuracy'].value)}.",
        )

    def section(self, audit: AuditRecord, result: ProbeResult) -> dict[str, Any]:
        return {"maps": _heat_maps(audit, result, self.read(result)) if audit.pictured else []}


class ShapeDimensionsView(CueView[ShapeDimensionsDetails]):
    details = ShapeDimensionsDetails

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        found, details = result.estimates, self.read(result)
        if details.shape_dimensions is None:
            return (
                "Whether the model's internal features respond to shape could not be measured.",
                "The features were the same for every image.",
            )
        return (
            f"Of the model's {counted(details.features, 'internal feature')}, about "
            f"{details.shape_dimensions:,} respond to shape and "
            f"{details.texture_dimensions:,} to texture.",
            f"Shape explains {rate(found['shape_score'])} of how those features vary between "
            f"images, and texture explains {rate(found['texture_score'])}.",
        )


def _heat_maps(
    audit: AuditRecord, result: ProbeResult, details: PatchesDetails
) -> list[dict[str, Any]]:
    if EXAMPLES not in result.exhibits:
        return []
    shown, titles = audit.arrays[result.exhibits[EXAMPLES]], Titles(audit)
    side, step, rows = details.patch, details.step, []
    for row, (pixels, heat) in enumerate(zip(shown["images"], shown["heat"], strict=True)):
        label, answer, rival = (str(shown[key][row]) for key in ("labels", "answers", "rivals"))
        top, left = (step * int(at) for at in np.unravel_index(heat[0].argmax(), heat[0].shape))
        scaled = heat / max(np.abs(heat).max(), 1e-12)
        rows.append(
            {
                "condition": "unchanged",
                "picture": picture(pixels),
                "label": titles[label],
                "answer": titles[answer],
                "right": answer == label,
                "heat": [
                    (titles[name], heat_picture(pixels, one, side, step))
                    for name, one in zip((label, rival), scaled, strict=True)
                ],
                "best": picture(pixels[top : top + side, left : left + side]),
            }
        )
    return rows


def _sample_size(audit: AuditRecord, result: ProbeResult) -> int | None:
    """The number of images that `texture` measured, or None if it took them all."""
    rows = len(audit.arrays.get(result.table or "", {}).get("id", ()))
    return rows if 0 < rows < audit.images.used else None
