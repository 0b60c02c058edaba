"""The patients that DICOM files name, as the units of their images."""

import importlib.util

import numpy as np

from cuecheck.data import dicom
from cuecheck.data.imageset import SPLIT, UNIT_NAME, FileImages, unit_ids
from cuecheck.data.request import Request


def with_patients(images: FileImages, request: Request) -> FileImages:
    """Units that a table gave are kept."""
    table = images.table
    own_loader = request.any_file and not importlib.util.find_spec("pydicom")
    if own_loader or (table["unit"] != table["id"]).any():
        return images
    patients = [
        dicom.patient_of(images.root / path) if dicom.may_be_dicom(path) else ""
        for path in table["path"]
    ]
    if not any(patients):
        return images
    if len(set(patients)) == 1:
        images.notes += ("All files have one PatientID, as if anonymised, so it is no unit.",)
        return images
    columns = {"unit": unit_ids(patients, table["id"].tolist())}
    if request.pooled:
        columns |= {
            SPLIT: table.get(SPLIT, np.full(len(images), "")),
            UNIT_NAME: np.array(patients),
        }
    images.table = table.with_columns(**columns)
    images.notes += ("Each PatientID is a unit.",)
    return images
