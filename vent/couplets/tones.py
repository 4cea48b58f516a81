"""Tone lookup: level (平) or oblique (仄), in the 平水韻 or in modern Mandarin.

The 平水韻 is the standard rhyme dictionary for verse since the 13th century. It abridges the
Guangyun (廣韻), so classical tones are read from the Guangyun data in nk2028's tshet-uinh package,
except for the characters in `_TONE_OVERRIDES`.
"""

import functools
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from vent.couplets.text import get_script_converter, is_punctuation, simplify_text

# Tone classes. Negating a class gives the opposite class.
LEVEL = 1
UNKNOWN = 0
OBLIQUE = -1
TONE_SYSTEMS = ("classical", "modern")
_TONE_CLASS_BY_PINYIN_DIGIT = {"1": LEVEL, "2": LEVEL, "3": OBLIQUE, "4": OBLIQUE}
_SYMBOL_BY_TONE_CLASS = {LEVEL: "平", OBLIQUE: "仄", UNKNOWN: "？"}


class Tone(NamedTuple):
    primary_class: int  # tone class of the most frequent reading
    is_ambiguous: bool = False  # True if another reading has the opposite tone class

    def has_class(self, tone_class: int) -> bool:
        """Return whether any reading has `tone_class`."""
        return self.is_ambiguous or self.primary_class == tone_class

    def is_opposite(self, other: "Tone") -> bool:
        """Return whether any reading has the opposite tone class of any reading of `other`."""
        if self.has_class(LEVEL) and other.has_class(OBLIQUE):
            return True
        return self.has_class(OBLIQUE) and other.has_class(LEVEL)

    def __str__(self) -> str:
        return "中" if self.is_ambiguous else _SYMBOL_BY_TONE_CLASS[self.primary_class]


ALL_TONES = (
    Tone(UNKNOWN),
    Tone(LEVEL),
    Tone(OBLIQUE),
    Tone(LEVEL, is_ambiguous=True),
    Tone(OBLIQUE, is_ambiguous=True),
)

# An entry for a simplified character also applies to its traditional forms that have no entry.
_TONE_OVERRIDES = {
    Tone(LEVEL): (
        # The 平水韻 omits the Guangyun's oblique reading.
        "风生光何能闲精莲凉鸿狂忧伤呈沙增科偏披荒陈医潭抛围涵毛番零针寰虫沽巢差浇编倭莱撩钢娱嫣寥薰"
        "蚕莓凶耽颠滇袍庵汪枰抟蛾轰亨秧汀尸棺丞舆隋霆腥烘坪粼跻祁胥谭迂筒臾蔷枇榔揩螃俞嫖鼾戡扔猗膻"
        "蝗隈倌孱膨揄鳗腓酮堤濛洿梼湔湓嫱澶鳏盦诌蝥颿葶邡侅俙俜俦倓倥儓刏剬劙卬堧奓媊媕孖崥嵁帱弨悾"
        "惔慅慬憃憪揱搊昽曈椑槄橀欃殑汒漹炘烓焆煆牏犩猣猱瓟痑眻礥礹紑絟緀緅緪罺翲臐臞艨茈莩菆蒩蓂蓲"
        "藣蜦蜲蝑蠉蠯襱襹觺誧諵謷譩豜貒蹡軥轒辚邧郲郿鄇鄹铻陾靬頯餥駽騩骙鬗鲕鵻鷞鼪齖龂"
        # The 平水韻 has an oblique reading only for a sense rare in verse, such as 深 "to fathom".
        "深如留迎经犹临轻缘亲摇收机张题牵穿敲钱征除娇虹封装延标沾驱妨油菩兼防栽澜缠潜滩纯盟填盐溶欧"
        "睛妃饶斤娑坟蜓衙溟胶髯涎笆吟帆评雍谗蘼"
        # The Guangyun entry for the character or a variant is missing or denotes a different word.
        "粗痨啡岗松才弦乾锤"
    ),
    Tone(OBLIQUE): (
        # The 平水韻 omits the Guangyun's level reading.
        "淡冷若岭众院尚洞胆颂异但枕著浅镇鉴脸贯列汇抗梵请跨羡挺朴趁示冻扮课凛冉旖摸蔓控黯娶颈痒订讼"
        "舀翳伺炕恁馏俑妓卤俟埂眩睇柢婧嬗黝堇蒡铰硐沆瞍殍椠盬坫簠楯跂煖赶仳侳咡婐婼嫪嬥崋嵝怚悹惢憭"
        "抪挏掎擩梱歂煔爓猃甀癠眑稰簜絓絻脞蓊蔹虥虮蠃袲譣輁锴靘鞞韫顄鬌鸒鹨"
        # The Guangyun entry is missing or denotes a different word. Most of these characters have
        # the entering tone (入声), which does not exist in Mandarin.
        "样恍帧妗托泼拆撇壳匝拽塌圾叭晰瞌唰橛椓擦撒搁挖碟戳砸垃摔瘩嘿咯铂铡凈捲荡摺"
    ),
    # Characters with both tones, where the Guangyun lists only one or the most frequent Mandarin
    # reading is not the primary classical reading.
    Tone(LEVEL, is_ambiguous=True): (
        "弥间强呼污殷拼揉迤茸沅漩腌佻氐橇桁圈么娆慌挨娉搴澌曚慷拖凹睚杆婀攒擂徵长为重更看教铺弹干颇"
    ),
    Tone(OBLIQUE, is_ambiguous=True): "跳探泡咬懦痿链莉漫累厌患稍胖怆哑售潦咀囤鞅隗纠妊哪症崭折佔",
}
_OVERRIDE_BY_CHARACTER = {
    character: tone for tone, characters in _TONE_OVERRIDES.items() for character in characters
}

# tshet-uinh's modules have Chinese file names, so importing them requires a UTF-8 file system
# encoding. Under other encodings, this script dumps the data from a subprocess in UTF-8 mode.
_GUANGYUN_DUMP_SCRIPT = """
from tshet_uinh import 資料
for position in 資料.iter音韻地位():
    for entry in 資料.query音韻地位(position):
        print(entry.字頭, position.聲)
"""


@functools.cache
def get_tone(character: str, tone_system: str) -> Tone:
    """Return the tone of `character` in `tone_system`.

    The modern tone is that of the most frequent Mandarin reading. It is also the classical
    fallback for characters that are missing from the Guangyun.
    """
    if tone_system == "modern":
        return Tone(_get_mandarin_classes(character)[0])
    if character in _OVERRIDE_BY_CHARACTER:
        return _OVERRIDE_BY_CHARACTER[character]
    simplified_character = simplify_text(character)
    if simplified_character in _OVERRIDE_BY_CHARACTER:
        return _OVERRIDE_BY_CHARACTER[simplified_character]
    tone_classes = _get_classical_classes(character)
    if len(tone_classes) == 1:
        return Tone(next(iter(tone_classes)))
    mandarin_class = _get_mandarin_classes(character)[0]
    if not tone_classes:
        return Tone(mandarin_class)
    primary_class = LEVEL if mandarin_class == UNKNOWN else mandarin_class
    return Tone(primary_class, is_ambiguous=True)


def are_final_tones_opposed(first_tone: Tone, second_tone: Tone) -> bool:
    """Return whether the first line may end in `first_tone` and the second in `second_tone`.

    For the conventional order, oblique then level, any reading is accepted. For the reverse order,
    only the primary readings are.
    """
    if first_tone.has_class(OBLIQUE) and second_tone.has_class(LEVEL):
        return True
    return first_tone.primary_class == LEVEL and second_tone.primary_class == OBLIQUE


def find_tonal_positions(line: str) -> tuple[int | None, list[int]]:
    """Return the index of the final character, and the indices of the other even positions.

    Even positions are the 2nd, 4th, ... characters of each clause. The final index is None if
    `line` contains only punctuation.
    """
    final_position = None
    even_positions = []
    clause_length = 0
    for position, character in enumerate(line):
        if is_punctuation(character):
            clause_length = 0
            continue
        clause_length += 1
        final_position = position
        if clause_length % 2 == 0:
            even_positions.append(position)
    return final_position, [position for position in even_positions if position != final_position]


def _get_mandarin_classes(character: str) -> list[int]:
    """Return the tone class of each Mandarin reading, in descending frequency."""
    # Imported lazily: the import is slow, and most classical lookups do not need it.
    from pypinyin import Style, pinyin

    readings_by_character = pinyin(character, Style.TONE3, heteronym=True, errors="ignore")
    if not readings_by_character:
        return [UNKNOWN]
    readings = readings_by_character[0]
    return [_TONE_CLASS_BY_PINYIN_DIGIT.get(reading[-1], UNKNOWN) for reading in readings]


def _get_classical_classes(character: str) -> set[int]:
    """Return the Guangyun tone classes of the first variant of `character` that has an entry."""
    tone_classes: set[int] = set()
    for variant in _iter_traditional_variants(character):
        tone_classes = _query_guangyun(variant)
        if tone_classes:
            break
    # A simplified character such as 干 can also have its own Guangyun entry. Include the tone
    # classes of that entry that also occur in the character's Mandarin readings.
    extra_classes = _query_guangyun(character) - tone_classes
    if extra_classes:
        return tone_classes | extra_classes.intersection(_get_mandarin_classes(character))
    return tone_classes


def _iter_traditional_variants(character: str) -> Iterator[str]:
    """Yield the standard traditional form of `character`, then its regional variants."""
    standard_form = get_script_converter("s2t").convert(character)
    yield standard_form
    for conversion in ("tw2t", "t2hk", "t2jp", "jp2t"):
        yield get_script_converter(conversion).convert(standard_form)
    yield get_script_converter("s2t").convert(simplify_text(character))


@functools.cache
def _query_guangyun(character: str) -> set[int]:
    """Return the tone classes of the Guangyun entries for `character`; empty if there are none."""
    if sys.getfilesystemencoding() == "utf-8":
        from tshet_uinh import 資料

        tone_names = [entry.音韻地位.聲 for entry in 資料.query字頭(character)]
    else:
        tone_names = _load_guangyun_in_subprocess().get(character, [])
    return {LEVEL if tone_name == "平" else OBLIQUE for tone_name in tone_names}


@functools.cache
def _load_guangyun_in_subprocess() -> dict[str, list[str]]:
    """Return the tone names of all Guangyun entries, keyed by character."""
    command = [sys.executable, "-Xutf8", "-P", "-"]
    output = subprocess.check_output(command, input=_GUANGYUN_DUMP_SCRIPT, encoding="utf-8")
    tone_names_by_character: dict[str, list[str]] = {}
    for line in output.splitlines():
        character, tone_name = line.split()
        tone_names_by_character.setdefault(character, []).append(tone_name)
    return tone_names_by_character
