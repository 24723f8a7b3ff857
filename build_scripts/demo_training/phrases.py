"""Many ways to say the few things that the model knows. The tokenizer ignores letter case."""

import re
import string
from random import Random

from triton_omni.tools.demo.shapes import COLORS, RIDDLES, SHAPES

# A grammar: `{name}` stands for one of that rule's alternatives, and `[words]` is there half of the time.
_RULES = {
    "hue": "color|color|colour",
    "please": "||||||please|can you|could you|could you please|now|just|would you|hi,|ok, now|let's"
    "|i want you to",
    "draw": "draw|draw|draw me|generate|create|make|make me|paint|render|show me|sketch|give me|produce"
    "|i want|i would like|i'd like|i need",
    "picture": "picture|image|drawing|photo|illustration|icon",
    "adjective": "||||||||simple|single|nice|solid|plain|bright|big|small|large|perfect|flat|beautiful"
    "|filled",
    "a": "a|a|a|a|a|a|one|the|an|",
    "setting": "||||||||on white|on a white background|in the middle|in the center|, centered|for me"
    "|, please",
    "figure": "{a} {adjective} {color} {shape}|{a} {adjective} {color} {shape}|a {color} {shape}"
    "|{other_figure}",
    "other_figure": "{a} {shape} in {color}|{a} {shape} that is {color}|{a} {color} {hue}ed {shape}"
    "|{a} {color}-{hue}ed {shape}|{shape}, {color}|{a} {shape} {hue}ed {color}|{color} {shape}"
    "|{a} {shape} filled with {color}|a {color} {shape} shape|a {shape} and make it {color}",
    "request": "{subject}|{subject} {setting}|{please} {draw} {subject} {setting}|{please} {draw} {subject}"
    "|{please} {draw} {a} {picture} of {subject} {setting}|{a} {picture} of {subject}",
    "like": "the {hue} of {thing}|the {hue} of {thing}|[in] the [same] {hue} as {thing}"
    "|in the {hue} of {thing}|with the {hue} of {thing}|{hue}ed like {thing}|that is the {hue} of {thing}"
    "|that has the {hue} of {thing}",
    "it": "it|it|it|it|this|the shape|the {shape}|the {shape}|this {shape}|the {old} {shape}|the object"
    "|the {picture}",
    "edit": "make {it} {color}|make {it} {color}|make it {color}|turn {it} {color}"
    "|{recolor} {it} [in] {color}|{change} {it} to {color}|{change} the {hue} [of {it}] to {color}"
    "|{change} its {hue} to {color}|{other_edit}|{other_edit}",
    "other_edit": "{color}|in {color}|{it} should be {color}|i want {it} [to be] {color}"
    "|fill {it} with {color}|{change} {it} from {old} to {color}|replace {old} with {color}"
    "|make it {color} instead of {old}|turn {it} into a {color} {shape}|make it a {color} {shape}"
    "|[the] same [{shape}] but {color}|{change} {it} to a {color} one|a {color} {shape}"
    "|{recolor} {it} to {color}",
    "recolor": "paint|{hue}|re{hue}|re{hue}|repaint|dye",
    "change": "change|change|change|switch|set|convert",
    "afterthought": "|||||||||instead|please|, please|now|, thanks|and keep the rest"
    "|, keep its size and position",
    "edit_request": "{please} {edit} {afterthought}",
    "tell": "tell me|please tell me|can you tell me|could you tell me|do you know|say",
    "name": "name|tell me|identify|describe|give me|state|what is|what is|what's",
    "what": "what|what|what|which",
    "here": "||||here|in the {picture}|in this {picture}",
    "seen": "it|it|this|this|that|the shape|this shape|the object|the figure|the {picture}|this {picture}",
    "colored": "{seen}|the {shape}|the {shape}|this {shape}|{seen}",
    "shaped": "it|this|this|that|the object|the figure|the {color} shape|the {color} object"
    "|the {color} thing",
    "ask_color": "{what} {hue} is {colored} {here}|{what} {hue} is {colored}|{name} the {hue} of {colored}"
    "|{tell} {what} {hue} {colored} is|{what} {hue} does {colored} have|{other_ask_color}",
    "other_ask_color": "[{what}] {hue}|{what} {hue} do you see {here}|{name} its {hue}"
    "|{name} the {hue} {here}|and the {hue}|what is the {shape}'s {hue}",
    "ask_shape": "{what} shape is {shaped} {here}|{what} shape is {shaped}"
    "|{name} the shape [of {shaped}] {here}|{tell} {what} shape {shaped} is|{what} shape do you see {here}"
    "|{other_ask_shape}|{other_ask_shape}",
    "other_ask_shape": "[{what}] shape|{what} shape is [shown] in {a} {picture}|{what} shape is shown {here}"
    "|what kind of shape is {shaped}|{name} its shape|and the shape|what geometric shape is {shaped}"
    "|is {shaped} a circle, a square or a triangle|{name} this shape|{what} shape is drawn {here}",
    "ask_both": "what is this|what is it|what's this|what do you see {here}|{please} describe it|describe"
    "|{please} describe the {picture}|describe this [{picture}]|what is in the {picture}"
    "|caption this {picture}|what is in this {picture}|what does the {picture} show"
    "|{what} {hue} and shape is {shaped}|{name} the shape and [its] {hue}|{tell} what this is|",
    "ask_thing": "{what} {hue} is {thing}|{name} the {hue} of {thing}",
    "small_talk": "hello|hi|hi there|who are you|what can you do|help|tell me a story|how are you|thank you"
    "|what is the capital of france|write a poem|{nonsense}|{nonsense} {nonsense}|what is {nonsense}",
    "anything": "something|anything|a shape|a {nonsense}|{nonsense} {nonsense}|a cat|a house",
}
# These stand apart because nonsense is cut from `_RULES`, and the earlier phases must not depend on them.
_INTERLEAVING_RULES = {
    "any": "any|any|any|a|a|some|a random|a {adjective}",
    "of": "of|in",
    "order": "draw|draw|{please} draw|{please} {draw}",
    "and": "and|and|and|and|and then|, then|, and|then",
    "report": "name|name|name|name|tell me|say|identify|state|describe",
    "report_color": "{report} its {hue}|{report} its {hue}|{report} its {hue}|{report} the {hue}"
    "|{tell} what {hue} it is|{tell} {what} {hue} you {chose}",
    "chose": "chose|used|picked",
    "report_shape": "{report} its shape|{report} its shape|{report} the shape|{tell} what shape it is",
    "report_both": "describe it|name it|{tell} what it is|{tell} what you see|{report} its {hue} and shape",
    "next": ",|,|, then|and|then",
    "system": "you are a helpful assistant|think, draw and then answer|answer briefly|you can draw pictures"
    "|be brief|think with words and pictures|{nonsense} {nonsense} {nonsense}|{system}. {system}",
}
_FILLERS = (
    "very really quite lovely little neat clean pretty kindly quickly cute crisp minimal vector style art "
    "high quality thanks hey well maybe also again then so and with for of on is my your our some today "
    "friend logo clear sharp bold new good great only exactly answer briefly word look at"
)
_STOPS = {"statement": ("", "", "", "", ".", ".", "!", "?"), "question": ("?", "?", "?", "?", "", ".")}
_SYNONYMS = {"circle": ("disc", "disk", "dot", "ball"), "square": ("box",), "triangle": ("triangle",)}

SELF_DESCRIPTION = "i am a toy model that only knows colored circles, squares and triangles"
INTERLEAVING_HINT = "ask me to draw any circle and name its color"


class Phrases:
    """Random phrases. With `noisy`, some carry words that the model must learn to ignore."""

    def __init__(self, random: Random, *, noisy: bool = True) -> None:
        self._random, self._noisy = random, noisy

    def drawing(self, color: str | None, shape: str | None) -> str:
        """Ask for a picture, leaving open whatever is None."""
        if color and shape:
            subject = "{figure}"
        else:
            subject = "{a} {adjective} {shape}" if shape else "a {color} shape" if color else "{anything}"
        if shape and self._random.random() < 0.04:
            shape = self._random.choice(_SYNONYMS[shape])
        return self._say("{request}", "statement", subject=subject, color=color or "", shape=shape or "")

    def riddle(self, thing: str, shape: str) -> str:
        subject = "{a} {adjective} {shape} {like}|a {shape} {like}"
        return self._say("{request}", "statement", subject=subject, thing=self._vary(thing), shape=shape)

    def edit(self, old: str, shape: str, color: str) -> str:
        return self._say("{edit_request}", "statement", old=old, shape=shape, color=color)

    def edit_riddle(self, old: str, shape: str, thing: str) -> str:
        template = "{please} make {it} {like}"
        return self._say(template, "statement", old=old, shape=shape, thing=self._vary(thing))

    def question(self, color: str, shape: str) -> tuple[str, str]:
        """Return a question about a picture, and its answer."""
        answers = {"{ask_color}": color, "{ask_shape}": f"a {shape}", "{ask_both}": f"a {color} {shape}"}
        (template,) = self._random.choices(list(answers), (2, 3, 1))
        if self._random.random() < 0.15:  # the picture decides, not a wrong word in the question
            color, shape = self._random.choice(list(COLORS)), self._random.choice(SHAPES)
        return self._say(template, "question", color=color, shape=shape), answers[template]

    def chat(self) -> tuple[str, str]:
        """Return a question without a picture, and its answer."""
        if self._random.random() < 0.5:
            return self._say("{small_talk}", "question"), SELF_DESCRIPTION
        thing = self._random.choice(list(RIDDLES))
        return self._say("{ask_thing}", "question", thing=self._vary(thing)), RIDDLES[thing]

    def drawing_and_question(
        self, color: str | None, shape: str | None, recolor: str | None
    ) -> tuple[str, str]:
        """Return a request to draw, perhaps to edit, and to name the result, and the answer's template."""
        answers = {
            "{report_color}": "the {shape} is {color}",
            "{report_shape}": "it is a {shape}",
            "{report_both}": "it is a {color} {shape}",
        }
        (question,) = self._random.choices(list(answers), (4, 1, 1))
        open_color = not color and self._random.random() < 0.15
        subject = "a {shape} {of} any {hue}" if open_color else "{any} {color} {shape}"
        edit = f"{{next}} make it {recolor}" if recolor else ""
        words = _INTERLEAVING_RULES | {"color": color or "", "shape": shape or "shape"}
        request = self._say(f"{{order}} {subject} {edit} {{and}} {question}", "statement", **words)
        return request, answers[question]

    def system(self) -> str:
        return self._say("{system}", "statement", **_INTERLEAVING_RULES)

    def _vary(self, thing: str) -> str:
        noun = re.sub("^(an?|the) ", "", thing)
        plural = re.sub("y$", "ie", noun).replace("tomato", "tomatoe").replace("leaf", "leave") + "s"
        described = f"[a] {self._random.choice(('ripe', 'fresh', 'clear', 'deep'))} {noun}"
        forms = (thing, noun, f"the {noun}", plural if thing.startswith(("a ", "an ")) else thing, described)
        return self._random.choices(forms, (6, 1, 1, 1, 1))[0]

    def _say(self, template: str, mood: str, **words: str) -> str:
        parts = self._expand(template, _RULES | words).split()
        if self._noisy and self._random.random() < 0.3:
            for _ in range(self._random.choice((1, 1, 1, 2, 2, 3, 6))):
                extra = (
                    self._nonsense() if self._random.random() < 0.4 else self._random.choice(_FILLERS.split())
                )
                parts.insert(self._random.randint(0, len(parts)), extra)
        text = " ".join(parts).replace(" ,", ",") + self._random.choice(_STOPS[mood])
        if self._noisy and self._random.random() < 0.05:
            return self._random.choice((" {}", "{} ", "{}\n", '"{}"', "{}...")).format(text)
        return text

    def _expand(self, template: str, rules: dict[str, str]) -> str:
        def fill(match: re.Match[str]) -> str:
            if match[1] == "nonsense":
                return self._nonsense() if self._noisy else ""
            return self._expand(self._random.choice(rules[match[1]].split("|")), rules)

        template = re.sub(r"\[(.*?)\]", lambda match: self._random.choice((match[1], "")), template)
        return re.sub(r"\{(\w+)\}", fill, template)

    def _nonsense(self) -> str:
        """Join pieces of known words and stray characters, as the tokenizer sees an unknown word that way."""
        pieces = []
        for _ in range(self._random.randint(1, 3)):
            word = self._random.choice(
                self._random.choice(list(_RULES.values())).split("|") + _FILLERS.split()
            )
            word = re.sub("[^a-z]", "", word)
            start = self._random.randint(0, max(len(word) - 2, 0))
            stray = self._random.choice(4 * string.ascii_lowercase + string.digits + ":;-()é")
            pieces.append(self._random.choice((word[start : start + 3], word[:3], stray)))
        return "".join(pieces)


def reason(thing: str, color: str) -> str:
    """Return the opening of a thought about a riddle."""
    return f"{thing} is {color},"


def thought(plan: str, thing: str | None = None, color: str = "") -> str:
    return f"<think>{reason(thing, color)} so {plan}</think>" if thing else f"<think>{plan}</think>"
