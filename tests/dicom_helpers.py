"""Test DICOM series, written independently of the package's DICOM writer."""

import numpy as np
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid

PATIENT_TAGS = {"PatientName": "Müller^Anna", "PatientBirthDate": "19610403", "PatientID": "H-4711"}
PATIENT_IDENTIFIERS = ("müller", "mueller", "muller", "anna", "19610403", "04.1961", "h-4711")
T1_TAGS = {"SeriesDescription": "Ax T1 SE", "RepetitionTime": 550, "EchoTime": 9}
T2_TAGS = {"SeriesDescription": "t2_tse_tra", "RepetitionTime": 4500, "EchoTime": 95}


def write_dicom_series(directory, volume, tags, *, skip=(), jitter=0, slopes=False, study="1", uid=None):
    """Write the RAS+ `volume` to `directory`, one randomly named file per slice.

    `skip` lists slice indices to omit, `jitter` is the position noise in mm, and `slopes` varies the rescale
    slope.
    """
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    affine = np.diag([-1, -1, 1, 1]) @ volume.affine
    uid = uid or generate_uid()
    for index in (index for index in range(volume.shape[2]) if index not in skip):
        slope = 0.1 * (1 + index % 3 * slopes)
        image = Dataset()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        position = affine[:3] @ [0, 0, index, 1] + rng.uniform(-jitter, jitter, 3)
        fields = {
            "SpecificCharacterSet": "ISO_IR 100",
            "SOPClassUID": MRImageStorage,
            "SOPInstanceUID": generate_uid(),
            "StudyInstanceUID": f"1.2.3.{study}",
            "SeriesInstanceUID": uid,
            "FrameOfReferenceUID": f"1.2.4.{study}",
            "Modality": "MR",
            "ImageType": ["ORIGINAL", "PRIMARY", "M"],
            "ScanningSequence": "SE",
            "SeriesNumber": 3,
            "InstanceNumber": int(rng.integers(1000)),
            "ImagePositionPatient": np.round(position, 5).tolist(),
            "ImageOrientationPatient": np.round(affine[:3, :2] / volume.spacing[:2], 7).T.ravel().tolist(),
            "PixelSpacing": np.round(volume.spacing[1::-1], 5).tolist(),
            "SliceThickness": round(volume.spacing[2], 5),
            "RescaleSlope": round(slope, 3),
            "RescaleIntercept": 0,
        }
        image.update(fields | PATIENT_TAGS | tags)
        image.set_pixel_data(np.rint(volume.data[:, :, index].T / slope).astype(np.int16), "MONOCHROME2", 16)
        image.save_as(directory / f"IM{image.SOPInstanceUID[-9:]}", enforce_file_format=True)
    return directory
