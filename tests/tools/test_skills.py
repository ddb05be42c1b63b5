import pytest

from toolnexus import ConfigError, create_toolkit

SKILL = "---\nname: release\ndescription: Cuts a release.\n---\n\nTag it.\n"


def save(folder, text, name="SKILL.md"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


async def test_a_skill_is_listed_and_its_body_and_files_load_on_demand(tmp_path):
    folder = save(tmp_path / "team/release", SKILL).parent
    save(folder / "notes", "Steps.", "steps.md")
    (tmp_path / "loop").symlink_to(tmp_path)
    [tool] = await create_toolkit(skills_dir=tmp_path)
    assert tool.name == "skill" and tool.description.endswith("\n- release: Cuts a release.")
    save(folder, SKILL.replace("Tag", "Sign"))
    output = (await tool.execute({"name": "release"})).output
    assert output.startswith("Sign it.") and "notes/steps.md" in output
    assert (await tool.execute({"name": "release", "file": "notes/steps.md"})).output == "Steps."
    assert "outside" in (await tool.execute({"name": "release", "file": "../../other"})).output
    assert "the skills are: release" in (await tool.execute({"name": "deploy"})).output


@pytest.mark.parametrize(
    ("text", "listed"),
    [
        ("\ufeff" + SKILL.replace("\n", "\r\n"), "release: Cuts a release."),
        ("\n" + SKILL.replace("---", "--- ").replace("name", "Name"), "release: Cuts a release."),
        (SKILL.replace("Cuts a", ">\n  Cuts\n  a"), "release: Cuts a release."),
        (SKILL.replace("Cuts a", "Use when: a #1"), "release: Use when: a #1 release."),
        (SKILL.replace(" ", "\xa0", 2), "release: Cuts a release."),
        (SKILL.replace("name: release", "name: no"), "no: Cuts a release."),
        (SKILL.replace("name: release\n", ""), "folder: Cuts a release."),
    ],
)
async def test_a_skill_is_read_as_people_write_it(tmp_path, text, listed):
    save(tmp_path / "folder", text, "skill.md")
    [tool] = await create_toolkit(skills_dir=[tmp_path])
    assert tool.description.endswith(f"\n- {listed}")
    assert (await tool.execute({"name": listed.partition(":")[0]})).output == "Tag it."


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Only a body.", "two lines of ---"),
        ("---\nname: [a\n---\n", "not valid YAML"),
        ("---\nname: a\n---\n", "needs a name and a description"),
        (b"---\nname: caf\xe9", "line 2 is not UTF-8"),
        (SKILL, "has the same name"),
    ],
)
async def test_a_broken_skill_is_a_warning_and_the_others_load(tmp_path, text, message):
    save(tmp_path / "a", SKILL)
    broken = save(tmp_path / "b", text)
    with pytest.warns(UserWarning, match=message) as caught:
        toolkit = await create_toolkit(skills_dir=tmp_path)
    assert str(broken) in str(caught[0].message) and list(toolkit.problems) == [str(broken)]
    assert "- release" in toolkit.get("skill").description


async def test_a_missing_folder_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match="not a folder"):
        await create_toolkit(skills_dir=tmp_path / "missing")
