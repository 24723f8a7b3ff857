"""Tables, JSON documents and other fields, as benchmarks and spreadsheets write them."""

import json

import pytest

from tests.support.image_forms import PNG
from triton_omni import SetupError
from triton_omni.cli.batch.lines import read_lines

CAT = {"text_input": "a cat, asleep", "seed": 7}


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.txt", **options):
        (tmp_path / name).write_bytes(content.encode())
        return read_lines(tmp_path / name, {}, (), True, **options)

    return read


def prompts(read_back):
    lines, errors = read_back
    assert errors == {}
    return [line.request.text_input for line in lines]


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize(
    "content",
    [
        'Prompt,Seed,Note\r\n"a cat, asleep",7,x\r\n,,\r\n',
        "PROMPT;seed;Note;width\na cat, asleep;7,0;x;NA",
        "Note\tPrompts\tseed\twidth\nx\ta cat, asleep\t7",
        'prompt, seed, Note\n"a cat, asleep", 7, "x"',
        ',text input,seed,Note\n0,"a cat, asleep",7.0,x',
        ',caption,seed,Note\n0,"a cat, asleep",7,x',
        'Unnamed: 0,prompt,seed,Note\n0,"a cat, asleep",7,x',
        '#TYPE System.Object\n"prompt","seed","Note"\n"a cat, asleep","7","x"',
        "sep=;\nprompt;seed;Note\na cat, asleep;7;x\n\ufeffprompt;seed;Note",
        '```csv\nprompt,seed,Note\n"a cat, asleep",7,x\n```',
        json.dumps([{"Prompt": "a cat, asleep", "seed": 7.0, "Note": "x"}], indent=1),
        json.dumps({"instruction": "a cat, asleep", "seed": 7, "Note": "x"}, indent=1),
    ],
)
def test_every_form_of_a_row_gives_the_same_request(read, name, content):
    (line,), errors = read(content, name)
    assert (line.request.given(), line.fields, errors) == (CAT, {"Note": "x"}, {})
    assert line.digest == read(json.dumps(CAT))[0][0].digest


@pytest.mark.parametrize(
    ("content", "name", "expected"),
    [
        ('Prompt\na, b\n"c, ""d"""', "a.txt", ["a, b", 'c, "d"']),
        ("Prompts\n\nprompt,tag\na,Prompt", "a.csv", ["a"]),
        ('prompt,tag\n"a,\r\n\r\nb",x\nc,y', "a.csv", ["a,\n\nb", "c"]),
        (
            'Prompt\tNote\n"A B" on a wall\t\n"C"\t\na 12" disc\t',
            "a.tsv",
            ['"A B" on a wall', '"C"', 'a 12" disc'],
        ),
        ('Prompt\tNote\n"""A B"" on a wall"\t', "a.tsv", ['"A B" on a wall']),
        ("Prompt\na\nb, prompt, c", "a.csv", ["a", "b, prompt, c"]),
        ('prompt,tag\n"a\n```\nb",x', "a.csv", ["a\n```\nb"]),
        ("item_id,text,keywords\n1,a,b", "a.txt", ["a"]),
        ("Category, Prompt\nx, a", "a.txt", ["a"]),
        ("text,category\na,x", "a.txt", ["a"]),
        ("caption,file_name\na,x.png", "a.txt", ["a"]),
        ("a\nwriting,prompt,typewriter", "a.txt", ["a", "writing,prompt,typewriter"]),
        ('["a", "b"]', "a.json", ["a", "b"]),
        ('\n```json\n["a",\n"b"]\n```', "a.txt", ["a", "b"]),
        ('Prompts:\n{"prompt": "a"}\nb\nc', "a.txt", ["a", "b", "c"]),
        ("Prompt, Art Style\na,oil", "a.txt", ["a"]),
        ('Category, Prompt, Style, Artist\nx, "a, b", y, z', "a.txt", ["a, b"]),
        ("Prompts\nid,caption,seed\n1,a,5", "a.csv", ["a"]),
        ("a writing prompt\n---", "a.txt", ["a writing prompt", "---"]),
    ],
)
def test_quotes_titles_and_lists(read, content, name, expected):
    assert prompts(read(content, name)) == expected


@pytest.mark.parametrize("indent", [None, 1])
def test_an_object_of_objects_passes_its_keys_through(read, indent):
    lines, _ = read(json.dumps({"x": {"prompt": "a"}, "y": {"prompt": "b"}}, indent=indent), "a.json")
    assert [(line.number, line.fields) for line in lines] == [(1, {"key": "x"}), (2, {"key": "y"})]
    assert prompts(read('{"x": {"y": 1}, "prompt": "a"}\n{"prompt": "b", "x": {"y": {}}}')) == ["a", "b"]


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [
        ("think", "TRUE", True),
        ("negative_prompt", "7", "7"),
        ("seed", "9007199254740993", 2**53 + 1),
        ("cfg_text_scale", "4,5", 4.5),
        *(("sde_window", cell, [1, 2]) for cell in ("1 2", "[1,2]", "(1, 2)")),
        *(("cfg_interval", cell, [0.5, 1]) for cell in ("0.5 1", "[0.5,1]", "(0.5, 1.0)", "0,5; 1")),
        *(("stop", cell, ["a", "b"]) for cell in ('["a", "b"]', "['a', 'b']")),
        ("stop", "[end]", ["[end]"]),
    ],
)
def test_a_cell_has_its_inputs_type(read, column, cell, value):
    (line,), _ = read(f"prompt\t{column.replace('_', ' ').title()}\na\t{cell}")
    assert line.request.given()[column] == value


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a,1.23E+17,", "may have been rounded"),
        ("a,12345678901234568.0,", "may have been rounded"),
        ("a,1.500,", "thousands or decimals"),
        ("a,1,x,y", "does not fit the header"),
        ("a cat, asleep", "does not fit the header"),
        (",1,x", "text_input is required"),
        ("#NAME?,1,x", "lost this value"),
        ("Total,2,", "row of totals"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, row, cause):
    lines, errors = read(f'prompt,seed,tag\n"a\nb",1,x\n{row}\n', "a.csv")
    assert ([line.number for line in lines], list(errors)) == ([2], [4])
    assert cause in errors[4]


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ('prompt,seed\n"a,1\nb,2', "a.csv", "line 2 has a quote"),
        ('prompt,seed\na,1\n"b,2\na 12",3', "a.csv", "line 3 has a quote"),
        ('prompt\tseed\n"a\t1\nb\t2', "a.tsv", "line 2 has a quote"),
        ('prompt\tseed\n"a\t1\na 12"\t2', "a.tsv", "line 2 has a quote"),
        ('prompt,seed\n"a" b,1', "a.csv", "line 2 has a quote"),
        ("a sign,Text\na cat,Colors", "a.csv", "no header"),
        ("a cat\t1\na dog\t2", "a.txt", "it has tabs"),
        ("description,seed\na cat,1", "a.txt", "name that field prompt"),
        ("id,prompt_text\n1,a cat", "a.txt", "name that field prompt"),
        ("positive_prompt,negative_prompt\na,b", "a.txt", "name that field prompt"),
        ("No.;Prompt (English);Seed\n1;a;2", "a.txt", "did you mean text_input"),
        ("id,text,prompt_en\n1,OPEN,a sign", "a.csv", "name that field prompt"),
        ("text,promt\na,b", "a.csv", "did you mean text_input"),
        ("My list\nprompt,seed\na cat,1", "a.txt", "line 2 is a table's header"),
        ("\nprompt seed\n------ ----\na cat     1", "a.txt", "laid out for reading"),
        ("| prompt | seed |\n|---|---|\n| a cat | 1 |", "a.txt", "laid out for reading"),
        ("# Mine\n\n| prompt | seed |\n|---|---|\n| a cat | 1 |", "a.txt", "laid out for reading"),
        ("Prompt\n------\na cat", "a.txt", "laid out for reading"),
        ("My list\nid,prompt,style,artist\n1,a,oil,x", "a.txt", "line 2 is a table's header"),
        ('[{prompt: "a"}, {prompt: "b"}]', "a.txt", "not valid JSON"),
        ("prompt,seed,seed\na,1,2", "a.csv", "more than once"),
        ("prompt,steps\na,1", "a.csv", "did you mean num_inference_steps"),
        ("prompt,seed\n", "a.csv", "is empty"),
        ("['a', 'b']", "a.txt", "not valid JSON"),
    ],
)
def test_a_table_that_could_be_misread_is_refused_whole(read, content, name, cause):
    with pytest.raises(SetupError, match=cause):
        read(content, name)


def test_a_title_does_not_make_json_lines_a_table(read):
    lines, errors = read(f"# prompts\n{json.dumps(CAT)}", "a.jsonl")
    assert ([line.request.given() for line in lines], list(errors)) == ([CAT], [1])


@pytest.mark.parametrize(
    "content",
    [
        "prompt,refs\na,['a.png']",
        *(
            json.dumps({"prompt": "a", "edit_image": value})
            for value in (["a.png"], {"path": "a.heic"}, "https://example.com/a.png?raw=1", "data:image/png;")
        ),
    ],
)
def test_an_edit_is_not_drawn_without_a_source_that_is_listed_under_another_name(read, content):
    lines, errors = read(content)
    assert (lines, ["did you mean images?" in error for error in errors.values()]) == ([], [True])


def test_a_table_that_its_name_does_not_announce_is_remarked(read, caplog):
    read("prompt,tag\na,b", "a.csv")
    assert not caplog.text
    read("prompt,tag\na,b")
    assert "line 1 is read as a table's header" in caplog.text


def test_the_benchmarks_own_fields_pass_through(read):
    names = (
        "tag include exclude prompt_id Category Subcategory Challenge Note Explanation Hint id type task key "
        "index item_id image_id keywords edit_type task_type instruction_language explain_en gt_img "
        "reference reference_img models weight shape style source prompt_en original_prompt file_name text"
    )
    fields = dict.fromkeys([*names.split(), "prompt in Chinese", "Prompt (Chinese)"], "x")
    (line,), _ = read(json.dumps({"prompt": "a", **fields}))
    assert (line.request.given(), line.fields) == ({"text_input": "a"}, fields)


@pytest.mark.parametrize(
    ("names", "meant"),
    [
        ("sead seeds random_seed seed.1", "seed"),
        ("negative neg_prompt negative_promt", "negative_prompt"),
        ("steps num_steps inference_steps num_inference_step", "num_inference_steps"),
        ("cfg CFG_scale guidance_scale", "cfg_text_scale"),
        ("cfg_image_scale", "cfg_img_scale"),
        ("widht Width(px)", "width"),
        ("size resolution image_shapes", "width and height"),
        ("n num_images", "the flag --n"),
        ("image_path input_image ori_img id path control_path conditioning_image", "images"),
        ("lora_name adapter", "lora"),
        ("lora_weight", "lora_scale"),
        ("thinking", "think"),
        ("text_temperature do_sample", "temperature"),
        ("max_think_token_n max_length max_new_tokens", "max_tokens"),
        ("understanding_output", "modality"),
        ("system_prompt", "messages"),
        ("parameters", "its keys, as fields of the row"),
    ],
)
def test_a_near_miss_of_an_input_is_refused(read, names, meant):
    lines, errors = read("\n".join(json.dumps({"prompt": "a", name: "1.jpg"}) for name in names.split()))
    assert (lines, {error.partition("did you mean ")[2] for error in errors.values()}) == ([], {f"{meant}?"})


@pytest.mark.parametrize(
    "text",
    [
        "{masterpiece: 1.2}, a red circle, {sharp}",
        "{masterpiece:1.2}",
        "{seed: 1.2}, a tree",
        "{'80s: 1.2}, a car",
        "['80s] a car",
        "text, watermark, logo",
        "a bird, seed, a prompt",
        "text",
        "logo,text,mask",
        "1girl,solo,mask,holding,text,smile",
        "Prompt, a poster of a typewriter",
        "{style: 'anime'}, a red circle",
        'a screen that shows {"prompt": "hi"}',
        "{masterpiece}, a writing prompt: a red circle",
    ],
)
def test_a_prompt_that_resembles_json_or_a_header_is_a_prompt_anywhere(read, text):
    assert prompts(read(text)) == [text]
    assert prompts(read(f"{text}\na\n{text}")) == [text, "a", text]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{prompt: "a"}', "not valid JSON"),
        ("{tag: x, prompt: a", "not valid JSON"),
        ("{seed: 1}", "not valid JSON"),
        ('"prompt": "a"}', "not valid JSON"),
        ('{\\"seed\\": 1}', "not valid JSON"),
        ('{"prompt": "a", "seed": 1.23e17}', "may have been rounded"),
        ('{"prompt": "a", "tag": "\\ud800"}', "cannot be recorded"),
        (r'{"prompt": "a", "image": "C:\pics\a.png"}', "write a Windows path with /"),
        (r'{"prompt": "a", "image": "C:\users\a.png"}', "write a Windows path with /"),
        (r'{"prompt": "a", "image": "C:\new\table.png"}', "write a Windows path with /"),
        (r'{"prompt": "a", "mask": "pics\table.png"}', "write a Windows path with /"),
        (r'{"prompt": "a", "image": "C:\\pics\\a.png"}', "is a Windows path"),
        (r'{"prompt": "a", "image": "\\\\host\\a.png"}', "is a Windows path"),
        ('{"prompt": "a", "image": "C:/pics/a.png"}', "is a Windows path"),
    ],
)
def test_a_broken_object_among_prompts_is_never_drawn(read, text, cause):
    lines, errors = read(f"a\n{text}\nb")
    assert ([line.number for line in lines], cause in errors[2]) == ([1, 3], True)


def test_a_cells_pictures_may_have_backslashes_and_are_read_once(read, tmp_path, monkeypatch):
    (source := tmp_path / "pics/new.png").parent.mkdir()
    source.write_bytes(PNG)
    hashed = []
    monkeypatch.setattr("triton_omni.api.images.unwrap", lambda data, _: hashed.append(data) or data)
    table = "prompt,image\na,pics\\new.png\nb,['pics/new.png']\nc,C:\\new\\table.png"
    lines, errors = read(table, samples=2)
    assert ([line.sources for line in lines], hashed) == ([(source,)] * 4, [PNG])
    assert "is a Windows path" in errors[4]
