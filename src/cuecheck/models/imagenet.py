"""Coarse categories made of ImageNet's classes."""

import re
from collections.abc import Mapping, Sequence

from cuecheck.models.classifier import Classifier, Pooling
from cuecheck.models.labels import imagenet_vocabulary, normalised_name


def _members(ranges: Mapping[str, str]) -> dict[str, tuple[int, ...]]:
    def indices(text: str) -> tuple[int, ...]:
        spans = [[int(end) for end in span.split("-")] for span in text.split()]
        return tuple(index for span in spans for index in range(span[0], span[-1] + 1))

    return {name: indices(text) for name, text in ranges.items()}


# Geirhos et al., 2019.
SIXTEEN = _members(
    {
        "airplane": "404",
        "bear": "294-297",
        "bicycle": "444 671",
        "bird": "8 10-16 18-20 22-24 80-83 87-96 98-100 127-133 135-145",
        "boat": "472 554 625 814 914",
        "bottle": "440 720 737 898-899 901 907",
        "car": "436 511 817",
        "cat": "281-286",
        "chair": "423 559 765 857",
        "clock": "409 530 892",
        "dog": "152-191 193-203 205-226 228-241 243-250 252-257 259 261-263 265-268",
        "elephant": "385-386",
        "keyboard": "508 878",
        "knife": "499",
        "oven": "766",
        "truck": "555 569 656 675 717 734 864 867",
    }
)

# ImageNet-9 (Xiao et al., 2021), in its own order.
NINE = _members(
    {
        "dog": "151-170 173-268",
        "bird": "7-24 87-100 127-146",
        "vehicle": "407 408 428 436 444 468 511 547 555 561 565 569 573 586 603 609 612 627 656 "
        "661 665 670 671 675 690 705 717 734 751 757 791 802 803 817 820 829 847 864 866 867 870 "
        "880",
        "reptile": "33-68",
        "carnivore": "269-280 286-299 356-362 387 388",
        "insect": "300-326",
        "instrument": "401 402 420 432 486 494 513 541 546 558 566 577 579 593 594 641 642 683 "
        "684 687 699 776 822 875 881 889",
        "primate": "365-384",
        "fish": "0-6 389-397",
    }
)


def first_imagenet_output(model: Classifier) -> int | None:
    """The index of ImageNet's first class: 0, or 1 after a background. None for other models."""
    if model.outputs not in (1000, 1001):
        return None
    if model.class_names:
        known = imagenet_vocabulary(model.outputs).aliases
        pairs = zip(model.class_names, known, strict=True)
        # Class lists spell many names their own way, but another order matches next to none.
        if (
            sum(normalised_name(name) in map(normalised_name, aliases) for name, aliases in pairs)
            < 500
        ):
            return None
    return model.outputs - 1000


def with_sixteen_categories(model: Classifier) -> Classifier | None:
    """Scores each category by the mean probability of its classes. A sum would favour dogs."""
    model = model.unrestricted()
    if (first := first_imagenet_output(model)) is None:
        return None
    members = tuple(tuple(first + index for index in group) for group in SIXTEEN.values())
    return model.pooled(tuple(SIXTEEN), Pooling(members, "mean"))


def with_nine_categories(model: Classifier) -> Classifier | None:
    """Takes the top class, then its category. A tenth output stands for every other class."""
    model = model.unrestricted()
    if (first := first_imagenet_output(model)) is None:
        return None
    members = [tuple(first + index for index in group) for group in NINE.values()]
    rest = tuple(sorted(set(range(model.outputs)).difference(*members)))
    return model.pooled((*NINE, "none of the nine"), Pooling((*members, rest), "max"))


def nine_categories(labels: Sequence[str]) -> list[int] | None:
    """The category of each of ImageNet-9's folders, such as `02_wheeled vehicle`."""
    names = list(NINE)
    found = [re.fullmatch(r"0([0-8])_(?:\w+[ _])?([a-z]+)", label) for label in labels]
    indices = [int(m[1]) for m in found if m and names[int(m[1])] == m[2]]
    return indices if len(indices) == len(labels) else None
