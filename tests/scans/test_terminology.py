"""The codes that DICOM SEG gives to names."""

import pytest

from voxboost.scans.formats.dicom import terminology


def coded(*names):
    """The first name's type, side and region."""
    first = terminology.codings(names)[0]
    return ", ".join(code.meaning.lower() for code in first[1:] if code)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("kidney_left|Left Kidney|LeftKidney|Kidney_L|KIDNEY (left)|Left Kideny", "kidney, left"),
        ("rib_left_3|left rib 3|rib_L_03|Left third rib|left_rib3", "third rib, left"),
        ("vertebrae_L1|L1 vertebra|vertebra_l1", "l1 vertebra"),
        ("vertebrae_T12", "t12 vertebra"),
        ("gall bladder|Gallbladder", "gallbladder"),
        ("IVC|postcava|inferior_vena_cava", "inferior vena cava"),
        ("Portal and Splenic Veins|portal_vein_and_splenic_vein", "portal vein and splenic vein"),
        ("subclavian_artery_left", "subclavian artery, left"),
        ("lung_upper_lobe_right", "upper lobe of lung, right"),
        ("lung_middle_lobe_right", "middle lobe of right lung"),
        ("heart_ventricle_left|lv_pool", "left ventricle"),
        ("Right-Inf-Lat-Vent", "inferior horn of lateral ventricle, right"),
        ("3rd-Ventricle", "third ventricle"),
        ("Left-VentralDC|Left-Ventral-DC", "ventral diencephalon, left"),
        ("ctx-rh-precentral", "gray matter, right, cerebral cortex"),
        ("Left-AOrG--anterior-orbital-gyrus", "tissue, left, cerebral hemisphere"),
        ("liver tumour|hepatic tumor|Tumor of the liver", "neoplasm, liver"),
        ("kidney_cyst_left", "cyst, left, kidney"),
        ("Tumor core|enhancing tumour|cancer", "neoplasm"),
        ("kidney cortex", "tissue, kidney"),
        ("rest of kidney|rest of whole tumor|kidney and tumor|prostate/uterus|kidney+|left liver|not liver", "tissue"),
        ("|T1|L1|vertebrae_L6|rib_left_13|left right kidney|lung_middle_lobe_left|liver 2|肝 liver|medulla", "tissue"),
        ("skeletal muscle mass|no tumor|ctx-lh-unknown|left ventricle|tumor bed", "tissue"),
    ],
)
def test_a_name_gets_its_own_code_or_none(names, expected):
    for name in names.split("|"):
        assert coded(name) == expected, name


def test_a_ventricle_is_the_hearts_only_beside_the_heart():
    assert coded("left ventricle", "myocardium") == "left ventricle"
    assert coded("left ventricle", "white matter") == "tissue"


def test_typed_codes_have_valid_check_digits():
    """SNOMED CT ends each with a Verhoeff digit, which catches any one wrong digit and any swap of neighbours."""

    def is_valid(code):
        total = 0
        for place, digit in enumerate(map(int, reversed(code))):
            for _ in range(place % 8):
                digit = (1, 5, 7, 6, 2, 8, 3, 0, 9, 4)[digit]
            total = (total + (digit if total < 5 else -digit)) % 5 + 5 * ((total < 5) != (digit < 5))
        return total == 0

    typed = [code for code, *_ in (*terminology._OTHER_SINGLE, *terminology._OTHER_PAIRED)]
    assert all(map(is_valid, typed)) and len(set(typed)) == len(typed) and not is_valid("74281008")
