"""What unlabelled images from production say of a model. docs/fix.md describes it."""

from pydantic import BaseModel

from cuecheck.stats.intervals import Estimate


class Production(BaseModel):
    """How often a model and a teacher disagree in production, against on the test images.

    The three estimates are undefined if there was no teacher.
    """

    sentence: str
    model: str  # the row that was checked
    images: int  # from production, that were read
    test_images: int
    disagreement: Estimate = Estimate()
    test_disagreement: Estimate = Estimate()
    excess: Estimate = Estimate()  # the first less the second
    warns: bool = False  # whether the excess is surely above zero
    to_label: str | None = None  # the name of the ranked list, in the comparison's folder
