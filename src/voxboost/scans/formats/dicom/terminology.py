"""SNOMED CT codes for the names that models give their labels.

A name gets a structure's code only if all its words are that structure's, in any order. Any other is coded as Tissue.
"""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

Words = tuple[str, ...]  # sorted

# Each entry is a keyword of pydicom's dictionary, which also serves as a name, and then any other names.
_SINGLE = """
    Aorta: arota; Bladder: urinary bladder; BloodVessel: vessel; Brain; BrainStem: brainstem
    BrachiocephalicTrunk: brachiocephalic artery, innominate artery; Cerebellum; CerebrospinalFluid: csf; Colon
    CoronaryArtery; CorpusCallosum; Duodenum; Esophagus; Face; FourthVentricle: 4th ventricle
    Gallbladder: gall bladder; Heart; InferiorVenaCava: ivc, postcava; Larynx; Liver; Mandible; Midbrain; OpticChiasm
    Pancreas; Pericardium; PeripheralZoneOfTheProstate: pz, prostate pz; Pituitary: pituitary gland; PortalVein
    Prostate: prostate gland; PulmonaryArtery; PulmonaryVein; Rectum; Sacrum; SigmoidColon; SkeletalMuscle; Skull
    SmallIntestine: small bowel; SpinalCord; Spleen; SplenicVein; Sternum; Stomach; SuperiorVenaCava: svc
    ThirdVentricle: 3rd ventricle; Thymus; Thyroid: thyroid gland; Trachea; Uterus; Vertebra; Artery; Vein
    TransitionZoneOfTheProstate: tz, prostate tz; GrayMatter; WhiteMatter; CostalCartilage; Parenchyma
    LeftAtrium: heart left atrium; RightAtrium: heart right atrium
    LeftVentricle: heart left ventricle, lv pool; RightVentricle: heart right ventricle, rv pool
    LeftAuricularAppendage: left atrial appendage; RightAuricularAppendage: right atrial appendage
    MiddleLobeOfRightLung: lung middle lobe
"""
_PAIRED = """
    AdrenalGland: adrenal; Amygdala; BrachiocephalicVein; Breast; CaudateNucleus: caudate; Clavicle: clavicula
    CerebellarCortex: cerebellum cortex, cerebellum exterior; CerebellarWhiteMatter: cerebellum white matter
    CerebralCortex: cerebral gray matter; CerebralWhiteMatter; CommonCarotidArtery; CommonIliacArtery; CommonIliacVein
    EntorhinalCortex: ctx entorhinal, entorhinal area, ent entorhinal area; Femur; Fibula; GlobusPallidus: pallidum
    Hip; Hippocampus; Humerus; IliacArtery; IliacVein: iliac vena; Insula: ctx insula; InternalCarotidArtery
    InferiorHornOfLateralVentricle: inf lat vent, inferior lateral ventricle; InternalJugularVein; Kidney
    LateralVentricle; LowerLobeOfLung; Lung; NucleusAccumbens: accumbens, accumbens area; OpticNerve
    ParotidGland: parotid; Patella; Putamen; RenalArtery; RenalVein; Rib; Scapula; SeminalVesicle
    SubclavianArtery; SubmandibularGland; SubstantiaNigra; Thalamus: thalamus proper; Tibia; Ulna; UpperLobeOfLung
    Ureter
"""
_FINDINGS = """
    Cyst; Edema: peritumoral edema; Effusion; Hemorrhage; Lesion; Mass; Metastasis; Necrosis: necrotic tumor core
    Nodule; Neoplasm: tumor, cancer, cancer primary, whole tumor, tumor core, enhancing tumor, non enhancing tumor
"""
# Those that pydicom lacks, each with its code, its meaning and any other names.
_OTHER_SINGLE = (
    ("110765007", "Portal vein and splenic vein", "portal and splenic vein"),
    ("74281007", "Myocardium", "heart myocardium"),
    ("65985001", "S1 vertebra"),
)
_OTHER_PAIRED = (
    ("244849004", "Deep muscle of back", "autochthon"),
    ("181674001", "Gluteus maximus muscle", "gluteus maximus"),
    ("78333006", "Gluteus medius muscle", "gluteus medius"),
    ("75297007", "Gluteus minimus muscle", "gluteus minimus"),
    ("68455001", "Iliopsoas muscle", "iliopsoas"),
    ("48535007", "First rib", "rib 1", "1st rib"),
    ("78247007", "Second rib", "rib 2", "2nd rib"),
    ("25888004", "Third rib", "rib 3", "3rd rib"),
    ("25523003", "Fourth rib", "rib 4", "4th rib"),
    ("15339008", "Fifth rib", "rib 5", "5th rib"),
    ("59558009", "Sixth rib", "rib 6", "6th rib"),
    ("24915002", "Seventh rib", "rib 7", "7th rib"),
    ("5953002", "Eighth rib", "rib 8", "8th rib"),
    ("22565002", "Ninth rib", "rib 9", "9th rib"),
    ("77644006", "Tenth rib", "rib 10", "10th rib"),
    ("58830002", "Eleventh rib", "rib 11", "11th rib"),
    ("43993008", "Twelfth rib", "rib 12", "12th rib"),
)
_VERTEBRAE = {"C": 7, "T": 12, "L": 5}
# Parts that have no code of their own here, under the organ that they lie in.
_PARTS = """
    Kidney: kidney cortex, kidney medulla, kidney parenchyma, pelvicalyceal system
    Brain: basal forebrain, choroid plexus; Spine: intervertebral disc
    Cerebellum: cerebellar vermal lobule i v, cerebellar vermal lobule vi vii, cerebellar vermal lobule viii x
    CorpusCallosum: cc anterior, cc mid anterior, cc central, cc mid posterior, cc posterior
"""
_SPELLINGS = {
    **dict.fromkeys(("l", "lh", "lt"), "left"),
    **dict.fromkeys(("r", "rh", "rt"), "right"),
    **{"renal": "kidney", "kideny": "kidney", "hepatic": "liver", "pancreatic": "pancreas"},
    **{"tumour": "tumor", "oesophagus": "esophagus", "oedema": "edema", "haemorrhage": "hemorrhage", "grey": "gray"},
    **{"vertebrae": "vertebra", "arteries": "artery", "masses": "mass", "metastases": "metastasis", "disk": "disc"},
    "primaries": "primary",
}
_PLURALS = "cartilage cyst disc gland kidney lesion lobule lung nodule rib tumor tumour vein vessel"
_SINGULARS = {f"{word}s": word for word in _PLURALS.split()}
_WORD = re.compile(r"(?<![^\W_])[CTLSctls]\d+|\d+(?:st|nd|rd|th)|\d+|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\s_.,()-]")
_GYRUS = re.compile(
    r"\b(gyrus|(pre)?cuneus|operculum|planum|ifg|insula|calcarine|subcallosal)\b"
    r"|^(?=.*\b(cortex|lobule|pole)\b).*\b(frontal|parietal|occipital|temporal|motor)\b"
)
_NEGATIONS = {"rest", "non", "not", "no", "outside", "without", "and", "unknown", "corpuscallosum"}
_CARDIAC = {"heart", "cardiac", "myocardium", "atrium", "aorta", "pool"}
_MUSCULAR = {"muscle", "myocardium", "ventricle", "heart"}  # whose "mass" is their bulk


class Coding(NamedTuple):
    category: Code
    type: Code
    side: Code | None = None  # of the region if there is one, and otherwise of the type
    region: Code | None = None


class _Tables(NamedTuple):
    single: dict[Words, Code]
    paired: dict[Words, Code]
    findings: dict[Words, Code]
    parts: dict[Words, Code]


def codings(names: Sequence[str]) -> list[Coding]:
    """For all of a model's names together, since a "left ventricle" may be the brain's unless one names the heart."""
    worded = list(map(_words, names))
    is_cardiac = any(_CARDIAC.intersection(words) for words in worded)
    doubtful = () if is_cardiac else (codes.SCT.LeftVentricle, codes.SCT.RightVentricle)
    return [_tissue() if (each.region or each.type) in doubtful else each for each in map(_coding, worded)]


def _coding(words: Words) -> Coding:
    tables, sct = _tables(), codes.SCT
    if organ := _organ(words):
        is_fluid = organ[0] == sct.CerebrospinalFluid
        return Coding(sct.BodySubstance if is_fluid else sct.AnatomicalStructure, *organ)
    vessels = {("vessel",): sct.BloodVessel}
    for category, kinds in (
        (sct.MorphologicallyAbnormalStructure, tables.findings),
        (sct.AnatomicalStructure, vessels),
    ):
        for kind, code in kinds.items():
            if (rest := _without(words, kind)) == ():
                return Coding(category, code)
            if rest and (organ := _organ(rest)) and not (code == sct.Mass and _MUSCULAR.intersection(rest)):
                return Coding(category, code, organ[1], organ[0])
    side, rest = _side_of(words)
    if rest in tables.parts:
        return _tissue()._replace(side=side, region=tables.parts[rest])
    if _NEGATIONS.isdisjoint(words):
        if "ctx" in words and side:  # FreeSurfer's parcels
            return Coding(sct.Tissue, sct.GrayMatter, side, sct.CerebralCortex)
        if _GYRUS.search(" ".join(words)):
            return _tissue()._replace(side=side, region=sct.CerebralHemisphere)
    return _tissue()


def _tissue() -> Coding:
    return Coding(codes.SCT.Tissue, codes.SCT.Tissue)


def _organ(words: Words) -> tuple[Code, Code | None] | None:
    """With its side. A side of an unpaired organ, such as "left liver", is only a part of it."""
    tables, (side, rest) = _tables(), _side_of(words)
    if words in tables.single:
        return tables.single[words], None
    return (tables.paired[rest], side) if rest in tables.paired else None


def _side_of(words: Words) -> tuple[Code | None, Words]:
    """And the other words."""
    if ("left" in words) == ("right" in words):
        return None, words
    rest = tuple(word for word in words if word not in ("left", "right"))
    return codes.SCT.Left if "left" in words else codes.SCT.Right, rest


def _without(words: Words, removed: Words) -> Words | None:
    rest = list(words)
    for word in removed:
        if word not in rest:
            return None
        rest.remove(word)
    return tuple(rest)


def _words(name: str) -> Words:
    """Any sign other than a separator counts as a word, so that "prostate/uterus" and "kidney+" match nothing."""
    found = (str(int(word)) if word.isdecimal() and len(word) < 4 else word.lower() for word in _WORD.findall(name))
    singular = (_SINGULARS.get(word, word) for word in found if word not in ("of", "the"))
    return tuple(sorted(_SPELLINGS.get(word, word) for word in singular))


@functools.cache
def _tables() -> _Tables:
    vertebrae = [f"{part}{number}Vertebra" for part, count in _VERTEBRAE.items() for number in range(1, count + 1)]
    ventral = dict.fromkeys(map(_words, ("ventral dc", "ventral diencephalon")), codes.DCM.VentralDiencephalon)
    return _Tables(
        _table(";".join([_SINGLE, *vertebrae])) | _others(_OTHER_SINGLE),
        _table(_PAIRED) | _others(_OTHER_PAIRED) | ventral,
        _table(_FINDINGS),
        _table(_PARTS, with_keywords=False),
    )


def _table(text: str, with_keywords: bool = True) -> dict[Words, Code]:
    table = {}
    for entry in filter(str.strip, re.split(r"[;\n]", text)):
        keyword, _, others = entry.strip().partition(":")
        for name in filter(None, [keyword if with_keywords else "", *others.split(",")]):
            table[_words(name)] = getattr(codes.SCT, keyword)
    return table


def _others(entries: Sequence[Sequence[str]]) -> dict[Words, Code]:
    return {_words(name): Code(value, "SCT", names[0]) for value, *names in entries for name in names}
