"""The patients that DICOM files name, as the units of their images."""

import importlib.util

import numpy as np

from cuecheck.data import dicom
from cuecheck.data.imageset import SPLIT, UNIT_NAME, FileImages, unit_ids
from cuecheck.data.request import Request
from cuecheck.data.roles import patients_in_paths


def with_patients(images: FileImages, request: Request) -> FileImages:
    """Makes each patient a unit, by folders' names or DICOM headers, unless a table gave units."""
    table = images.table
    if (table["unit"] != table["id"]).any():
        return images
    patients = patients_in_paths(table["path"].tolist())
    if patients and patients[0] not in images.class_names:  # telling people apart is the task
        note = f"Each folder such as {patients[0]} is a unit."
    elif request.any_file and not importlib.util.find_spec("pydicom"):
        return images
    else:
        note = "Each PatientID is a unit."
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
    images.notes += (note,)
    return images
