"""The outline of a C file, from its tokens alone: where the marked loops are, and what stands around them."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from daskmap.frontend.c_source import Place, Token

_NOISE = {"__restrict", "__restrict__", "__extension__"}
_ANNOTATIONS = {"__attribute__", "__declspec", "_Alignas", "alignas", "_Pragma"}
_CONTROL = {"if", "else", "for", "while", "do", "switch", "case", "default", "return", "goto"}
_ASSIGNMENTS = {"=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>=", "++", "--"}
_IN_A_TYPE = {"*", "&", "&&", ":", "::", "<", ">", ">>", ")", "]", "}"}
_AFTER_A_DECLARED_NAME = {";", "=", ",", "(", "["}


def without_extensions(tokens: Sequence[Token]) -> Iterator[Token]:
    """Without the extensions that change no value."""
    stream = iter(tokens)
    for token in stream:
        if token.text in _ANNOTATIONS:
            depths = itertools.accumulate((each.text == "(") - (each.text == ")") for each in stream)
            next((depth for depth in depths if depth <= 0), None)
        elif token.text not in _NOISE:
            yield token


def marked_region(tokens: Sequence[Token], start: Place) -> tuple[int, int]:
    """Where the two pragmas begin."""
    texts = [token.text for token in tokens]
    opens, closes = (
        [n for n, text in enumerate(texts) if text == "#" and texts[n + 1 : n + 3] == ["pragma", word]]
        for word in ("scop", "endscop")
    )
    if not opens:
        place = next((token.place for token in tokens if token.text == "for"), start)
        raise place.refusal("there is no #pragma scop. Put it before the loop over time, and #pragma endscop after it.")
    if len(opens) > 1:
        raise tokens[opens[1]].place.refusal("this is a second #pragma scop, and a file can hold one stencil")
    if not closes or closes[0] < opens[0]:
        raise tokens[opens[0]].place.refusal("no #pragma endscop follows this #pragma scop")
    return opens[0], closes[0]


def function_around(texts: Sequence[str], position: int) -> Sequence[str]:
    depths = list(itertools.accumulate((text == "{") - (text == "}") for text in texts))
    start = next((n for n in range(position, 0, -1) if depths[n] <= 0), 0)
    return texts[start : next((n for n in range(position, len(texts)) if depths[n] <= 0), None)]


def visible_statements(tokens: Sequence[Token]) -> tuple[list[list[Token]], int]:
    """The statements and parameters of the blocks still open after these tokens, in order; and how many are global."""
    blocks: list[list[list[Token]]] = [[]]
    statement: list[Token] = []
    depth = 0
    for token in tokens:
        is_list = depth or any(each.text in ("=", "enum", "struct", "union") for each in statement[:2] + statement[-2:])
        if token.text == "{" and not is_list:
            blocks.append(_parameters(statement))
        elif token.text == "}" and not depth:
            del blocks[max(len(blocks) - 1, 1) :]
        elif token.text == ";" and not depth:
            blocks[-1] += [statement] * bool(statement)
        else:
            depth = max(depth + (token.text in "({") - (token.text in ")}"), 0)
            statement.append(token)
            continue
        statement = []
    return [each for block in blocks for each in block], len(blocks[0])


def _parameters(head: Sequence[Token]) -> list[list[Token]]:
    """Of a function, given what stands before its body; or what a `for` declares."""
    parts: list[list[Token]] = [[]]
    depth = 0
    for token in head:
        depth -= token.text == ")"
        if depth == 1 and token.text in (",", ";"):
            parts.append([])
        elif depth:
            parts[-1].append(token)
        depth += token.text == "("
    return [part for part in parts if part]


def may_declare(statement: Sequence[Token], name: str) -> bool:
    """Whether the name stands where a declaration would have it: after a type, and in no brackets or initialiser."""
    texts, depth, is_initialiser = [token.text for token in statement], 0, False
    if texts[0] in (*_CONTROL, "(", "*"):
        return False
    for position, (text, following) in enumerate(itertools.pairwise([*texts, ";"])):
        depth += (text in ("(", "[", "{")) - (text in (")", "]", "}"))
        if not depth and text in ("=", ","):
            is_initialiser = text == "="
        elif not (depth or is_initialiser):
            if text == name and position:
                return following.isidentifier() or following in _AFTER_A_DECLARED_NAME
            if not (text.isidentifier() or text.isdigit() or text in _IN_A_TYPE):
                break
    return False


def name_uses(texts: Sequence[str]) -> tuple[Counter[str], dict[str, int]]:
    """How often each name or an element of it is initialised, assigned or has its address taken;
    and the fewest subscripts that it has. An array with too few may be handed to a function that writes to it."""
    opened, past = [], {}
    for n, text in enumerate(texts):
        if text == "[":
            opened.append(n)
        elif text == "]" and opened:
            past[opened.pop()] = n + 1
    changes, fewest = Counter[str](), dict[str, int]()
    for n, name in enumerate(texts):
        start, end, subscripts = n, n + 1, 0
        while name.isidentifier() and end < len(texts):
            if end in past:
                end, subscripts = past[end], subscripts + 1
            elif (texts[start - 1], texts[end]) == ("(", ")"):  # As macros write it.
                start, end = start - 1, end + 1
            else:
                break
        changes[name] += not _ASSIGNMENTS.isdisjoint(texts[end : end + 1]) or texts[start - 1] in ("++", "--", "&")
        fewest[name] = min(fewest.get(name, subscripts), subscripts)
    return changes, fewest
