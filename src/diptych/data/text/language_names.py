"""The language that a column's or a file's name stands for."""

import re
from pathlib import PurePath

from diptych.data.sources.names import Source, name_of

# ISO 639-1, without id and no.
_CODES = frozenset(
    """aa ab af ak am an ar as av ay az ba be bg bi bm bn bo br bs ca ce ch co cr cs cu cv cy da de dv dz ee el en eo es
    et eu fa ff fi fj fo fr fy ga gd gl gn gu gv ha he hi ho hr ht hu hy hz ia ie ig ii ik io is it iu ja jv ka kg ki kj
    kk kl km kn ko kr ks ku kv kw ky la lb lg li ln lo lt lu lv mg mh mi mk ml mn mr ms mt my na nb nd ne ng nl nn nr nv
    ny oc oj om or os pa pi pl ps pt qu rm rn ro ru rw sa sc sd se sg si sk sl sm sn so sq sr ss st su sv sw ta te tg th
    ti tk tl tn to tr ts tt tw ty ug uk ur uz ve vi vo wa wo xh yi yo za zh zu""".split()
)
# These more often head a column of something else, so they count only beside a word such as "caption".
_DOUBTFUL = frozenset("am an as be gl is kg km lg ln lo mi mr ms my na or os pi ps rn sd sn so ss st to ts".split())
_VARIETY = re.compile("|(?!id)[a-z]{2}|hans|hant|latn|cyrl|arab")
_NAMES = dict(
    pair.split(":")
    for pair in """arabic:ar bengali:bn chinese:zh czech:cs danish:da deutsch:de dutch:nl english:en español:es
    finnish:fi français:fr french:fr german:de greek:el hebrew:he hindi:hi hungarian:hu indonesian:id italian:it
    japanese:ja korean:ko norwegian:no persian:fa polish:pl portuguese:pt romanian:ro russian:ru spanish:es swahili:sw
    swedish:sv thai:th turkish:tr ukrainian:uk urdu:ur vietnamese:vi 中文:zh 日本語:ja""".split()
)
_AFFIX = re.compile(r"^(?:caption|text|sentence)s?[\W_]+|[\W_]+(?:caption|text|sentence)s?$")


def language_name(name: str) -> str:
    """As a model stores it: 'German', 'DE' and 'caption_de' are all 'de'. Any other name is only put in lower case."""
    plain = _AFFIX.sub("", name.strip().casefold())
    return _NAMES.get(plain, plain).replace("_", "-")


def is_language(column: str) -> bool:
    code, _, variety = language_name(column).partition("-")
    bare = column.strip().casefold()
    is_code = code in _CODES and _VARIETY.fullmatch(variety) and (code not in _DOUBTFUL or _AFFIX.search(bare))
    return bool(is_code) or _AFFIX.sub("", bare) in _NAMES


def language_of_file(source: Source) -> str | None:
    """Of one named like val.de.csv, corpus.de or german.txt."""
    first, *others = PurePath(name_of(source)).name.casefold().split(".")
    return next((part for part in others if part in _CODES), _NAMES.get(first))
