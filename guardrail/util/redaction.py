"""Remove keys and passwords, and whatever the user's `redact` removes, from text that leaves a run."""

import json
import os
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from importlib import import_module
from itertools import pairwise
from typing import Any
from urllib.parse import quote, quote_plus

Redact = Callable[[str], str]

HIDDEN = "[redacted]"
_SECRET_NAME = re.compile(r"(?:KEY|TOKEN|SECRET|PASSWORD)$")
_SHORTEST_SECRET = 12  # a shorter value, such as "none" or "test", is also an ordinary word
_STRUCTURE = frozenset({"role", "type", "id", "name", "tool_call_id", "call_id", "tool_use_id", "status"})

# The token formats of these vendors come from detect-secrets. They are tried on long words only, for speed.
_VENDORS = (
    "aws azure_storage_key discord github_token gitlab_token mailchimp pypi_token sendgrid slack square_oauth"
    " stripe telegram_token twilio"
)
_LONG_WORD = re.compile(r"[\w./:+=-]{20,2000}", re.ASCII)

# What it lacks or only flags. A key may follow an escape such as \t or %3D, but not a letter, as in "task-".
_NEW_WORD = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-Fa-f]{2})|(?<=\\u[0-9A-Fa-f]{4}))"
_KEY = re.compile(
    _NEW_WORD
    + r"""(?:
      (?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|xai-|pypi-|pplx-|lsv2_)[\w-]{16,}
    | (?:hf|gsk|npm|r8)_[A-Za-z0-9]{30,}
    | (?:AIza|ya29\.)[\w-]{30,}
    | eyJ[\w-]{8,500}\.eyJ[\w-]{8,4000}\.[\w-]*
    | (?i:bearer)(?:[ \t]{1,4}|\\t|%20|\+)[\w.~+/-]{20,}=*
    )""",
    re.VERBOSE,
)
_KEY_HINTS = (
    *("sk-", "k_live", "k_test", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat", "glpat", "xox"),
    *("xai-", "pypi-", "pplx-", "lsv2_", "hf_", "gsk_", "npm_", "r8_", "aiza", "ya29", "eyj", "bearer"),
)
_PRIVATE_KEY = re.compile(  # one that was cut off has no last line
    r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----"
    r"(?:(?!-----)[\w\s+/=:,.|>→-]|\\{1,4}[nrt/])*+(?:-----END [A-Z0-9 ]{0,50}-----)?"
)
_END_OF_PRIVATE_KEY = re.compile(r"(?:[A-Za-z0-9+/=]{4,100}(?:\s|\\{1,4}[nr]){1,4}){1,120}+$")
_PRIVATE_KEY_FOOTER = re.compile(r"(?=-----END [A-Z0-9 ]{0,30}PRIVATE KEY)")

# A value is also hidden for the name that it is given, as in a settings file, a header or an option.
_NAME_END = (
    r"(?:pass(?:words?|wd|phrase)|[_;-]p(?:ass|wd?)|(?:db|ssh|require)pass|secret|token|credentials?"
    r"|secret[_-]?key[_-]?base"
    r"|(?:api|access|secret|private|auth|signing|encryption|master|account|license|app)[_-]?keys?)"
)
_QUALIFIER = r"\d{1,2}|v\d|prod|production|staging|dev|test|live|old|new|value|b64|base64"  # as in TOKEN_PROD
# Test runners print `PASS:`, and every shell has `PWD`.
_NAME = rf"(?:(?i:{_NAME_END}(?:_(?:{_QUALIFIER}))?)|\b(?:pass|pwd|(?:PASS|Pass)(?==))|SECRETS)"
_NAMES_A_SECRET = re.compile(rf"{_NAME}$|^(?i:(?:set-)?cookie|(?:proxy-)?authorization)$")
# Such a name, as in `stripe_key` or `TOKEN_GITHUB`, is of a secret only if its value looks random.
_VAGUE_WORDS = ("key", "auth", "_pat", "&sig", "password", "passcode", "secret", "token")
# Each case is spelled out, since a pattern that ignores case is several times slower.
_VAGUE_CASES = "|".join(f"{word}|{word.title()}|{word.upper()}" for word in _VAGUE_WORDS)
_VAGUE_NAME = rf"(?:{_VAGUE_CASES})(?:[sS]|String)?(?:[_-][\w-]{{1,30}}+)?"
_HAS_RANDOM_PART = r"(?=[\w+/=:,-]{0,60}?(?=[^\W_]{12})[^\W_]{0,12}?\d[A-Za-z]{1,12}+\d)"
_RANDOM = rf"{_HAS_RANDOM_PART}[\w+/=%:,-]{{12,2000}}+(?<![,:])(?![(\[]|\.\w)"
_VAGUE_FIELD = re.compile(rf"{_VAGUE_NAME}$")
_NAME_HINTS = ("pass", "pw", "secret", "token", "key", "credential")
# Those words are common in code and prose. This much quicker pattern finds whether one is given a value.
_HINT = "|".join(_NAME_HINTS)
_HINT_WITH_VALUE = re.compile(rf"""(?:{_HINT})[\w-]{{0,30}}+(?:[\\"'\]>]|\s{{0,80}}+(?:[:=?]|value:))""")
_NAMED_VALUE = re.compile(
    rf"""(?P<name>{_NAME}|KEY)
    (?P<sign>(?::[ ]str)?(?:\\*["'])?\]?[ \t]{{0,20}}(?:=>|[:?]=|[:=](?![:=]))[ \t]{{0,20}}|>
      |["']?(?:\r?\n|(?:\\+r)?\\+n)?[ ]{{1,40}}value:[ ]  # as Kubernetes sets a variable
      |\\*["'](?:[ ]value=|,\s{{0,40}}\\*"[Vv]alue\\*":[ ]?)(?=\\*["']))  # and XML and JSON do
    (?:(?P<quote>\\*["'])(?![\s,:+)\]}}])(?P<quoted>[^\n]{{1,2000}}?)(?<!\\)(?P=quote)
      |(?P<bare>[^\s"'\\<]{{1,2000}}+))""",
    re.VERBOSE,
)
# A line that holds one setting and nothing else, perhaps as `cat -n`, `grep -n` or a diff shows it.
_LINE_START = r"^(?:[ \t]{0,9}\d+[\t→]|[\w./-]{1,200}+:(?:\d+:)?|[+-])?"
_SETTING = re.compile(
    rf"""{_LINE_START}(?P<indent>[ \t]{{0,80}}+)(?P<keyword>(?:export|ENV|ARG|-)[ ])?
    (?=[\w.-]++[ ]*+[=:])(?P<name>[\w.-]{{0,60}}{_NAME})(?P<sign>[ ]{{0,20}}=[ ]{{0,20}}|:[ \t]{{1,20}})
    (?P<value>[^\s"'`<{{|>=&!](?:(?![ \t]\#)[^\r\n]){{3,2000}}+)""",
    re.VERBOSE | re.MULTILINE,
)
_SECTION = re.compile(rf"{_LINE_START}\[[\w .:-]+\]\r?$", re.MULTILINE)  # of an INI file
_WORDS = re.compile(r"[^\s()\[\]{}=;|]+(?: +[^\s()\[\]{}=;|&<>/$\"'+*%?:\\.-][^\s()\[\]{}=;|/\"]*)*(?<![,:])")
_PROGRAM = re.compile(
    r"(?:python[\d.]*|py(?:test)?|uvx?|poetry|tox|node|np[mx]|pnpm|yarn|bun|make|go|cargo|mvn|gradle|java"
    r"|ruby|bundle|rails|rake|php|(?:ba)?sh|docker|psql|mysql|git|gh|curl|aws|terraform|flask|sudo|env)\b"
)
_PROSE = re.compile(
    r"(?i:the|an?|your|if|this|optional|required|await|new|not|yield|lambda) |.* (?:or|if|as|is|for|of|to) "
)
_TYPE = re.compile(r"(?i:str(?:ing)?|bytes|bool(?:ean)?|int|number|any|text)\??$|(?:[A-Z][a-z]+)+\??$")
# What stands for a secret without being one: a variable, a template, a type, or code that fetches it.
_NO_VALUE = r"\$[A-Z_{(]|[{<]|%[s(]|\*+$|\.\.\.|\[redacted\]|os\.|(?i:none|null|true|false)\b"
_PLACEHOLDER = re.compile(rf"{_NO_VALUE}|\$[a-z]|\[")
_CODE = re.compile(r"[A-Za-z_][\w.]*+(?:[(\[](?:$|.*[)\],;:]$)|[,)]+:?$)|[A-Za-z_]+(?:\.[A-Za-z_]+)+;?$|\(")
_CODE_FOLLOWS = re.compile(r"(?<=;)|(?:\s|\\+n){0,80}[)}=|,?#]")
_IDENTIFIER = re.compile(r"(?:[a-z]*(?:_[a-z]+)+|[a-z]*(?:[A-Z][a-z]+)+|str|string|bytes|await|new);?")

# A YAML list of secrets, in a block or in brackets. `secrets:` usually lists only their names.
_LIST = re.compile(
    r"""(?P<name>(?i:passwords|api[_-]?keys|(?:access|api|auth)[_-]?tokens):)
    (?P<items>(?:\r?\n(?:[ \t]{0,9}\d+[\t→]|[+-])?[ ]{0,80}-[ ][^\r\n]{1,2000}+)++
      |[ ]\[[^\]\[\n]{4,2000}\])""",
    re.VERBOSE,
)
_BLOCK_ITEM = re.compile(rf"""(-[ ]["']?)(?!{_NO_VALUE}|- |[\w-]+:\s)[^\s"']{{4,}}+(?:[ ]+[^\s"'#]++)*""")
_FLOW_ITEM = re.compile(rf"""((?:\[|,)[ ]*["']?)(?!{_NO_VALUE}|[\w.]+\()[^\s"',\]]{{4,}}+""")
# The head of a table, as a CSV file or a database's shell has it. In code, a space follows each comma.
_TITLE = r"""(?:\w[\w .-]{0,40}+|"\w[\w .-]{0,40}+")"""
_TABLE_HEAD = re.compile(
    rf"""(?P<start>{_LINE_START})(?P<titles>\ufeff?{_TITLE}(?P<separator>[,;\t]){_TITLE}(?:(?P=separator){_TITLE})*+
    |[| ]{{0,80}}+(?:{_TITLE}[ ]*+\|[ ]*+)++(?:{_TITLE}[ ]*+)?)\r?""",
    re.VERBOSE,
)
# Alone, `pass` is a count of tests, and `token` is a parser's.
_SECRET_TITLE = re.compile(
    r"(?:pass(?:word|wd|phrase)|secret|token(?<=\w[ _-]token)|(?:api|secret|private|secret.access)[ _-]?key)"
    r'"? *+(?:[,;\t|\r\n]|$)'
)
_RULER = re.compile(rf"{_LINE_START}[\s|+:=-]+")

# These forms leave no doubt. In each, the first group is what comes before the secret.
_QUOTE = r"""\\*["']"""
_WORD = rf"""(?![-$<{{\[])(?:(?<=["'])[^"'\\\n]{{3,200}}(?={_QUOTE})|[^\s"'\\]{{3,2000}})"""
_COOKIES = r"""(?![${])(?:[^\s"'\\]|(?<=;) )+"""
_SAME_COMMAND = r"\b(?:[^\n|;&]|(?<=\\)\n){0,200}?\s"
_FORMS = {  # by the parts of which a text needs one
    ("://",): [
        r"""(://[^\s/:@"']{0,200}:)[^\s/"']{1,200}(?=@[\w\[])""",
        rf"(://)(?=[\w-]{{20}}){_HAS_RANDOM_PART}[\w-]{{20,200}}+(?=@\w)",  # a token in place of a user
    ],
    _VAGUE_WORDS: [
        rf"({_VAGUE_NAME}(?:{_QUOTE})?[ ]?[:=][ ]?\[?(?:{_QUOTE})?){_RANDOM}",
    ],
    _NAME_HINTS: [
        # A text after a type, a prefix or a wrapper, or as the default of a variable.
        r"((?:password|Password|PASSWORD|secret|Secret|SECRET|token|Token|TOKEN|api_?[kK]ey|API_KEY)"
        r"(?:_key|_KEY)?"
        rf"(?:(?::[ ][\w&\[\]|. ]{{1,30}})?[ ]?\??=[ ]?(?:[br]|SecretStr\()?|[ ](?:\|\||\?\?)[ ])"
        rf"(?P<quote>{_QUOTE}))(?!{_NO_VALUE})[^\s\"'\\]{{8,2000}}+(?=(?P=quote))",
        # A list of them, and a row of a table. In a table's head, the next cell is a plain word.
        rf"((?i:passwords|api_?keys)(?:{_QUOTE})?[ ]?[:=][ ]?\[\s{{0,40}}(?P<quote>{_QUOTE}))"
        rf"(?!{_NO_VALUE})[^\]]{{4,2000}}(?=(?P=quote),?\s{{0,40}}\])",
        rf"(?m)(^[| ]{{0,9}}[\w.-]{{0,60}}{_NAME}(?: {{0,80}}\| {{1,9}}|\t))"
        rf"(?!{_NO_VALUE})(?=[^\s|]{{0,99}}[A-Za-z]\d)[^\s|]{{6,2000}}+(?= {{0,80}}(?:\||\r?$))",
    ],
    ("${",): [
        rf"(\$\{{\w{{0,60}}{_NAME}:?[-=])(?![$\[])[^\s}}]{{4,2000}}+(?=\}})",
    ],
    (": |", ": >"): [
        rf"({_NAME}:[ ][|>]-?\r?\n[ ]{{1,80}}+)(?![$<{{\[])\S{{4,2000}}+(?=\r?\n|$)",  # a block in YAML
    ],
    ("authorization",): [r"((?i:authorization)\W{1,6}(?i:basic|token|bearer) )[\w.~+/=-]{8,}"],
    ("cookie",): [
        rf"""((?i:cookie)(?:(?:{_QUOTE})?: ?(?:{_QUOTE})?|(?:{_QUOTE})?\]? ?[=,]? ?{_QUOTE})"""
        rf"[\w.%-]{{1,99}}=){_COOKIES}",
        rf"(--cookie[ =][\w.%-]{{1,99}}=){_WORD}",
        r"(?m)(\t(?:TRUE|FALSE)\t\d+\t\S+\t)\S+",  # curl's file of cookies
    ],
    ("curl",): [
        rf"""(\bcurl{_SAME_COMMAND}(?:-[a-zA-Z]*[uU] ?|--(?:proxy-)?user[ =])(?:{_QUOTE})?"""
        rf"""[^\s:"']{{0,99}}:)(?![$<{{])[^\s"'\\]+""",
        rf"(\bcurl{_SAME_COMMAND}-b (?:{_QUOTE})?[\w.%-]{{1,99}}=){_COOKIES}",
    ],
    ("mysql", "mariadb"): [rf"(\b(?:mysql|mariadb)(?:dump|admin)?{_SAME_COMMAND}-p(?:{_QUOTE})?){_WORD}"],
    ("sshpass", " login ", "redis-cli"): [
        rf"((?:\bsshpass -p ?|\b(?:docker|podman|az) login{_SAME_COMMAND}-p |\bredis-cli{_SAME_COMMAND}-a )"
        rf"(?:{_QUOTE})?){_WORD}"
    ],
    ("identified by", "password '"): [r"((?:IDENTIFIED BY|(?i:with password)|\bPASSWORD) ')[^'\s%${]+(?=')"],
    ("auth=(",): [
        rf"(\bauth=\({_QUOTE}[^\n,]{{1,99}}, ?{_QUOTE}){_WORD}"
    ],  # as Python's HTTP clients take it
    ("variable ",): [
        rf"(\bvariable {_QUOTE}\w{{0,60}}{_NAME}{_QUOTE} \{{[^}}]{{0,300}}?default += {_QUOTE}){_WORD}"
    ],
    ("storepass", "keypass"): [
        rf"((?:-(?:store|key)pass |\b(?:store|key)Password {_QUOTE})){_WORD}"
    ],  # Java's
    ("machine ",): [rf"(\bmachine \S+\s+login \S+\s+password ){_WORD}"],  # .netrc
    ("--",): [
        rf"(--[a-z-]{{0,30}}(?:{_NAME_END}|pass)(?: (?:{_QUOTE})?|{_QUOTE}, ?{_QUOTE}))"
        rf"(?=[^\s\\]{{6}}){_WORD}",
    ],
    ("env ", "set -", "config set", "configure set", "requirepass", "#define"): [
        # A name and a value with only a space between them, as in a Dockerfile, a shell or a C header.
        rf"(?m)((?:{_LINE_START}[ \t]{{0,20}}(?:ENV|SetEnv)|\bsetenv|\bset -[gUx]+) +\w{{0,60}}{_NAME} +"
        rf"""(?:{_QUOTE})?)(?![$<{{\[])[^\n"'\\;&]{{4,2000}}(?<!\s)""",
        rf"((?:(?:\bconfig(?:ure)? set [\w./:-]{{0,99}}{_NAME}|\brequirepass) (?:{_QUOTE})?"
        rf"|#define +\w{{0,60}}{_NAME} +{_QUOTE})){_WORD}",
    ],
    ("define(", "env(", "environ.get(", "set(", "put(", "setdefault(", "property(", "header("): [
        # The arguments of a function that sets something, as in PHP's define('DB_PASSWORD', '...').
        rf"((?i:define|env|environ\.get|set|put|setdefault|property|header)\( ?{_QUOTE}[\w.-]{{0,60}}"
        rf"(?:{_NAME}|_KEY|_SALT){_QUOTE}, {{0,40}}(?P<quote>{_QUOTE}))"
        rf"(?!{_NO_VALUE}|(?P=quote))[^\n]{{4,2000}}?(?=(?P=quote) ?[,)])",
    ],
}
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')
_COLOUR = re.compile(r"(?:\x1b|\\{1,4}(?:u001[bB]|x1[bB]|033|e))\[[0-9;]{0,40}[mK]")


class Redactor:
    def __init__(self, redact: Redact | None = None):
        self._redact = redact

    def text(self, text: str) -> str:
        return str(self.json(text))

    def json(self, value: Any) -> Any:
        """A copy with every text cleaned. `redact` does not see the fields that give a message its shape."""
        names = filter(_SECRET_NAME.search, os.environ)
        secrets = [spelling for name in names for spelling in _spellings(os.environ[name])]
        # Texts come again, above all in several runs of one task.
        return self._cleaned(value, cache(lambda text: _without_secrets(text, secrets)), _STRUCTURE)

    def _cleaned(self, value: Any, clean: Redact, spared: frozenset[str], key: object = None) -> Any:
        is_named = isinstance(key, str) and _NAMES_A_SECRET.search(key)
        if is_named and isinstance(value, str | int) and _is_secret(str(key), str(value)):
            return HIDDEN
        if isinstance(value, str) and _VAGUE_FIELD.search(str(key)) and re.fullmatch(_RANDOM, value):
            return HIDDEN
        if isinstance(value, str):
            if self._redact and key not in spared:
                value = self._redact(value)
            uncoloured = value
            if "\x1b" in value or "\\" in value:  # `grep --color` puts codes inside a key
                uncoloured = _COLOUR.sub("", value)
            cleaned = clean(uncoloured)
            if cleaned == uncoloured:
                return value
            return cleaned
        if key in ("input", "arguments"):  # a tool's own fields
            spared = frozenset()
        if isinstance(value, dict):
            cleaned_fields = {name: self._cleaned(part, clean, spared, name) for name, part in value.items()}
            if "value" in value and _NAMES_A_SECRET.search(str(value.get("name") or key)):
                cleaned_fields["value"] = self._cleaned(cleaned_fields["value"], clean, spared, "secret")
            return cleaned_fields
        if isinstance(value, list | tuple):
            parts = []
            for before, part in pairwise([None, *value]):
                name = is_named and key
                if _is_option(before) and not _is_option(part):  # as in a command's arguments
                    name = before
                parts.append(self._cleaned(part, clean, spared, name))
            return parts
        return value


def _is_option(word: object) -> bool:
    return isinstance(word, str) and word.startswith("--")


def _without_secrets(text: str, secrets: Sequence[str]) -> str:
    if len(text) < 8:  # too short even for `pwd=` and a value
        return text
    if text.startswith('{"'):  # such as a call's arguments, whose lines are inside strings
        text = _JSON_STRING.sub(lambda string: _without_secrets_in_json(string[0], secrets), text)
    if "PRIVATE KEY" in text:
        *before_footers, rest = _PRIVATE_KEY_FOOTER.split(_PRIVATE_KEY.sub(HIDDEN, text))
        ends = (part[:-8000] + _END_OF_PRIVATE_KEY.sub(HIDDEN, part[-8000:]) for part in before_footers)
        text = "".join(ends) + rest
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    # The patterns are slow, so each is tried only on a text that has a part of it.
    lowered = text.lower()
    has = lowered.__contains__
    if any(map(has, _KEY_HINTS)):
        text = _KEY.sub(HIDDEN, text)
    if any(map(has, _NAME_HINTS)):
        if _HINT_WITH_VALUE.search(lowered):
            text = _NAMED_VALUE.sub(_without_named_value, _without_settings(text))
        if _SECRET_TITLE.search(lowered):
            text = _without_columns(text)
    if any(map(has, ("passwords:", "keys:", "tokens:"))):
        text = _LIST.sub(_without_items, text)
    for hints, forms in _FORMS.items():
        if any(map(has, hints)):
            for form in forms:
                text = re.sub(form, rf"\1{HIDDEN}", text)
    return _LONG_WORD.sub(lambda word: _without_vendor_key(word[0]), text)


def _without_secrets_in_json(string: str, secrets: Sequence[str]) -> str:
    with suppress(ValueError):  # it was cut off
        text = json.loads(string)
        if (cleaned := _without_secrets(text, secrets)) != text:
            return json.dumps(cleaned)
    return string


def _without_settings(text: str) -> str:
    """Hide the whole value on each line of settings, even if it has spaces or looks like a variable."""
    section = _SECTION.search(text)

    def hide(line: re.Match[str]) -> str:
        secret = _secret_of_setting(line, in_section=bool(section and section.end() < line.start()))
        if not secret:
            return line[0]
        return line[0].removesuffix(line["value"]) + HIDDEN + line["value"].removeprefix(secret)

    return _SETTING.sub(hide, text)


def _secret_of_setting(line: re.Match[str], in_section: bool) -> str | None:
    """The start of the line's value that is a secret. None if the line may be code or prose."""
    name = line["name"]
    value = line["value"].rstrip()
    first, _, rest = value.partition(" ")
    if re.match(_NO_VALUE, value) or name.startswith(("self.", "this.")) or _is_count(name, first):
        return None
    # In a list of arguments or fields, the lines around tell that this one is code.
    before = line.string[max(line.start() - 4, 0) : line.start()].rstrip()
    if line["indent"] and (before.endswith(("(", "{", ",")) or value.endswith((",", ";"))):
        return None

    if line["sign"] == "=" and (name.isupper() or "." in name or line["keyword"]):
        is_command = _PROGRAM.match(rest) or not _WORDS.fullmatch(value)  # as in `TOKEN=... npm test`
        if is_command:
            return first
        return value
    if not _WORDS.fullmatch(value) or _PROSE.match(value) or (rest and value.endswith(".")):
        return None
    if name.lower() in ("token", "secret", "credentials", "pass") and rest:  # these are ordinary words too
        if value.islower() and name != "token" and name.islower():
            return value
        return None
    if name in ("token", "Token") or _TYPE.match(value) or _CODE.match(value) or value == name:
        return None
    is_assignment = "=" in line["sign"] and (line["sign"] != "=" or line["indent"])
    if is_assignment and not (rest or in_section):
        return None
    return value


def _without_items(found: re.Match[str]) -> str:
    item = _FLOW_ITEM if found["items"].startswith(" [") else _BLOCK_ITEM
    return found["name"] + item.sub(rf"\1{HIDDEN}", found["items"])


def _without_columns(text: str) -> str:
    """Hide each cell of a table whose column is named as a secret."""
    lines = text.split("\n")
    head = None
    for number, (line, following) in enumerate(pairwise([*lines, ""])):
        if head and (row := _row_without_secrets(line, head)):
            lines[number] = row
        elif head := _TABLE_HEAD.fullmatch(line):
            is_head = head["separator"] or _RULER.fullmatch(following)  # with bars, any row looks like one
            if not (is_head and _SECRET_TITLE.search(line.lower())):
                head = None
    return "\n".join(lines)


def _row_without_secrets(line: str, head: re.Match[str]) -> str | None:
    """None if the line is no row of that table."""
    if _RULER.fullmatch(line):
        return line
    start = ""
    if head["start"] and (found := re.match(_LINE_START, line)):
        start = found[0]
    separator = head["separator"] or "|"
    titles = head["titles"].split(separator)
    cell = rf"""[{separator}]("[^"]*+"[^{separator}]*+|[^{separator}]*+)"""
    cells = re.findall(cell, separator + line.removeprefix(start))
    if len(cells) != len(titles):
        return None
    for column, title in enumerate(titles):
        value = cells[column].strip(' "\r')
        if _SECRET_TITLE.search(title.lower()) and _is_secret("", value):
            cells[column] = cells[column].replace(value, HIDDEN)
    return start + separator.join(cells)


def _is_count(name: str, value: str) -> bool:
    """As in `pass=1024 fail=0` or `pass: 97.5%`. A shell's `pwd` is no password either."""
    return name.lower() in ("pass", "pwd") and bool(re.match(r"[\d.%]{1,5}(?!\w)|[/~]", value))


def _without_named_value(found: re.Match[str]) -> str:
    name, sign, mark, quoted, bare = found.groups()
    whole_name = re.split(r"[^\w-]", found.string[max(found.start() - 60, 0) : found.end("name")])[-1]
    if sign == ">" and not found.string.startswith("</", found.end()):
        return found[0]
    value = quoted or bare
    if bare and (_CODE.match(bare) or found.string.startswith((" or ", " if ", " ?? "), found.end())):
        return found[0]
    # In `password = new_password` the value is a variable. In `--password=new_password` it is not.
    is_in_code = (
        sign not in ("=", ": ") or _CODE_FOLLOWS.match(found.string, found.end()) or _TYPE.match(value)
    )
    may_be_variable = bare and not (whole_name.isupper() and sign == "=")
    if may_be_variable and (bare == whole_name or (is_in_code and _IDENTIFIER.fullmatch(bare))):
        return found[0]
    if bare and name in ("token", "Token") and not any(map(str.isdigit, bare)) and sign != "=":
        return found[0]
    if name == "KEY":  # many are keys of a dictionary, but those seldom have a digit
        is_secret = len(value) >= _SHORTEST_SECRET and any(map(str.isdigit, value))
    else:
        is_secret = _is_secret(whole_name, value)
    if is_secret:
        return f"{name}{sign}{mark or ''}{HIDDEN}{mark or ''}"
    return found[0]


def _is_secret(name: str, value: str) -> bool:
    """Whether `value`, under a `name` that suggests so, is a secret. Parsers have short tokens too."""
    shortest = 8 if name.lower().endswith("token") and not name.isupper() else 4
    return len(value) >= shortest and not (_PLACEHOLDER.match(value) or _is_count(name, value))


@lru_cache(maxsize=4096)  # most long words are paths, which come again and again
def _without_vendor_key(word: str) -> str:
    return _vendor_formats().sub(HIDDEN, word)


@lru_cache(maxsize=256)
def _spellings(secret: str) -> list[str]:
    """A secret as JSON, a shell, a URL or a quotation would write it, and its lines. Longest first."""
    forms = {secret, " ".join(secret.split()), quote(secret, errors="replace"), repr(secret)[1:-1]}
    forms |= {quote_plus(secret, errors="replace"), shlex.quote(secret).strip("'")}
    forms |= {re.sub(r'(["\\$`])', r"\\\1", secret), *map(str.strip, secret.splitlines())}
    for _ in range(2):  # a call's arguments are JSON, and may hold JSON
        forms |= {json.dumps(form, ensure_ascii=escapes)[1:-1] for form in forms for escapes in (True, False)}
    long_enough = len(secret) >= _SHORTEST_SECRET
    return sorted((f for f in forms if long_enough and len(f) >= _SHORTEST_SECRET), key=len, reverse=True)


@cache
def _vendor_formats() -> re.Pattern[str]:
    plugins = [import_module(f"detect_secrets.plugins.{name}") for name in _VENDORS.split()]
    detectors = [
        d
        for plugin in plugins
        for d in vars(plugin).values()
        if getattr(d, "__module__", "") == plugin.__name__
    ]
    return re.compile("|".join(f"(?:{p.pattern})" for d in detectors for p in getattr(d, "denylist", ())))
