import multiprocessing.dummy
from types import SimpleNamespace

import pytest
from nnunet_cases import ct_case, narrow

from voxboost.bench import nnunet_folders as folders


@pytest.fixture(scope="session", autouse=True)
def quick_fingerprints():
    """Before it plans, nnU-Net would start a process to draw 10⁸ voxels from cases that have 10⁴."""
    from nnunetv2.experiment_planning.dataset_fingerprint import fingerprint_extractor

    class Quick(fingerprint_extractor.DatasetFingerprintExtractor):
        def run(self):
            self.num_foreground_voxels_for_intensitystats = 100_000
            return super().run()

    threads = SimpleNamespace(get_context=lambda _: multiprocessing.dummy)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fingerprint_extractor, "DatasetFingerprintExtractor", Quick)
        patch.setattr(fingerprint_extractor, "multiprocessing", threads)
        yield


@pytest.fixture(scope="session")
def ct(tmp_path_factory):
    labels = {"background": 0, "=2+2": 1, **{f"organ {i}": i for i in range(2, 40)}}
    dataset = {"channel_names": {"0": "CT"}, "labels": labels}
    return folders.write(tmp_path_factory.mktemp("ct"), ct_case, (2, 2, 2), dataset, folds=2, edit=narrow)
