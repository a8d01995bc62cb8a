import json
import re
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from milvus_phh import ImageIndex
from milvus_phh.demo import draw_images

pytestmark = pytest.mark.browser

TOKEN = "a-tökén-that-is-long-enough"
JARGON_PATTERN = re.compile(r"encoder|distance|\bbits\b|--\w|/tmp/|\.db|Milvus")
DISPATCH_FILE_EVENT_SCRIPT = """async ([bytes, eventType]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], `${eventType}.jpg`, {type: "image/jpeg"}));
    const Event = eventType === "drop" ? DragEvent : ClipboardEvent;
    dispatchEvent(new Event(eventType, {dataTransfer: data, clipboardData: data}));
}"""
TILE_POSITIONS_SCRIPT = "tiles => tiles.map((tile) => [tile.record.id, tile.offsetTop, tile.offsetLeft])"


@pytest.fixture
def page(browser):
    page, errors, hosts = browser.new_context().new_page(), [], set()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: hosts.update(re.findall(r"https?://([^:/]+)", request.url)))
    yield page
    assert (errors, hosts) == ([], {"127.0.0.1"})


@pytest.fixture(scope="session")
def library_directory(tmp_path_factory):
    """A directory of 150 images and their export.parquet. Dates ascend with the index; the first ten have no date."""
    directory = tmp_path_factory.mktemp("library")
    draw_images(directory, 150)
    rows = [json.loads(line) for line in (directory / "metadata.jsonl").read_text().splitlines()]
    for row_index, row in enumerate(rows):
        row |= {
            "year": None,
            "album": ["Home", "Sea, sand"][row_index % 2],
            "taken": f"{1900 + row_index}-05-06T07:08:09" if row_index > 9 else None,
        }
        row["tags"] += ["Paris, France"] * (row_index in (20, 30))
    (directory / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with ImageIndex(directory / "a.db") as index:
        index.ingest(directory, visual="sift")
        index.export(directory / "export.parquet")
    return directory


@pytest.fixture
def served_index(library_directory, index_options, cli_flags, server_factory):
    """The index, and the URL of a server for it that allows writes."""
    with ImageIndex(**index_options) as index:
        index.ingest(library_directory / "export.parquet")
        with server_factory("--allow-writes", *cli_flags) as url:
            yield index, url


def get_tiles(page):
    return page.locator("#photos a")


def submit_search(page, query_text):
    page.get_by_role("combobox", name="Search").fill(query_text)
    with page.expect_response("**/search") as response_info:
        page.keyboard.press("Enter")
    expect(page.locator("#photos")).to_have_attribute("aria-busy", "false")
    return response_info.value.request.post_data_json


def test_page_filters_and_restores_state_from_history(served_index, page):
    page.goto(served_index[1])
    expect(get_tiles(page).first).to_contain_text("149.jpg")
    expect(get_tiles(page).first.locator("img")).to_have_js_property("naturalWidth", 256)
    page.get_by_label("Album", exact=True).select_option(label="Sea, sand (75)")
    page.get_by_label("To", exact=True).fill("1913-05-06")
    expect(get_tiles(page)).to_have_text([re.compile("013"), re.compile("011")])
    page.go_back(), page.go_back()
    page.get_by_label("Filter by tag").fill("par")
    page.get_by_role("option", name="paris, france").click()
    assert submit_search(page, "boat")["with_tags"] == ["paris, france"]
    expect(get_tiles(page)).to_have_count(2)
    page.get_by_role("combobox", name="Search").fill("a boat paris, f")
    page.get_by_role("option", name="paris, france").click()
    expect(page).to_have_url(re.compile(r"q=a\+boat\+paris%2C\+france&"))
    page.get_by_role("combobox", name="Search").fill("boat ")
    page.get_by_label("Album", exact=True).select_option(label="Home (75)")
    expect(page).to_have_url(re.compile("q=boat&.*Home"))
    get_tiles(page).first.click()
    page.get_by_role("button", name="Close").evaluate("button => { button.click(); button.click(); }")
    expect(page).to_have_url(re.compile("Home%22%7D$"))

    page.goto(f"{served_index[1]}?at=149")
    expect(get_tiles(page)).to_have_count(150)
    expect(page.locator("#photos .heading").last).to_have_text("No date")
    get_tiles(page).nth(100).evaluate("tile => tile.scrollIntoView()")
    expect(page).to_have_url(re.compile("at=(9.|100)$"))
    get_tiles(page).nth(100).click()
    page.get_by_role("button", name="Next").click()
    page.reload()
    expect(page.locator("#title")).to_have_text("048.jpg")
    expect(page.locator("#details")).to_contain_text("May 6, 1948")
    page.get_by_role("button", name="More like this").click()
    assert submit_search(page, "night")["id"] == "048.jpg"
    page.go_back(), page.go_back()
    expect(page.locator("#title")).to_have_text("048.jpg")
    page.keyboard.press("Escape")
    expect(get_tiles(page).nth(101)).to_be_in_viewport()


def test_page_shows_parsed_text_as_removable_chips(served_index, page):
    page.goto(served_index[1])
    submit_search(page, "boat from Home before 1950 -night")
    chips = page.get_by_role("group", name="How the words were read").locator(".chip > span")
    expect(chips).to_have_text(["Album: Home", "Date: before 1950", "Without: night"])
    page.get_by_role("button", name="Remove Date: before 1950").click()
    expect(page.get_by_role("combobox", name="Search")).to_have_value("boat from Home -night")
    expect(chips).to_have_text(["Album: Home", "Without: night"])
    submit_search(page, "048.jpg")
    expect(get_tiles(page)).to_have_text([re.compile("048.jpg")])
    submit_search(page, "sunest")
    page.get_by_role("button", name="Remove Spelling: sunest → sunset").click()
    expect(get_tiles(page)).to_have_count(0)
    expect(chips).to_have_count(0)


@pytest.mark.milvus
def test_page_reflects_edits_and_external_writes(served_index, page, library_directory):
    index, url = served_index
    page.goto(f"{url}?open=149.jpg")
    suggestion = page.locator("#suggested button").first
    suggested_tag = suggestion.inner_text().removeprefix("+ ")
    suggestion.click()
    page.get_by_label("Add a tag", exact=True).fill("<b>rare</b>, other")
    page.keyboard.press("Enter")
    page.get_by_label("Remove the tag other").click()
    expect(page.locator("#tags")).not_to_contain_text("other")
    assert index.get("149.jpg").tags[-2:] == [suggested_tag, "<b>rare</b>"]
    page.keyboard.press("Escape")
    submit_search(page, "<b>rare</b>")
    get_tiles(page).first.click()
    expect(page.locator("#reasons")).to_contain_text("It is tagged <b>rare</b>.")
    assert not JARGON_PATTERN.search(page.locator("body").inner_text())

    page.goto(url)
    expect(get_tiles(page).first.locator("img")).to_have_js_property("naturalWidth", 256)
    Image.open(library_directory / "000.jpg").resize((100, 80)).save("new.jpg")
    index.ingest([{"id": "149.jpg", "image": Path("new.jpg").read_bytes()}])
    index.delete("148.jpg")
    expect(page.locator("#count")).to_have_text("149 photos")
    get_tiles(page).nth(1).click()
    expect(page.locator("#viewer-failure")).to_have_text("That photo is no longer in the library.")
    page.goto(url)
    expect(get_tiles(page).first.locator("img")).to_have_js_property("naturalWidth", 100)


def test_pagination_keeps_tile_positions_and_recovers_from_error(served_index, page):
    page.set_viewport_size({"width": 1280, "height": 400})
    page.goto(served_index[1])
    expect(get_tiles(page)).to_have_count(48)
    page.keyboard.type("night flo")
    page.get_by_role("option", name="flower").wait_for()
    page.keyboard.press("ArrowDown"), page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(r"q=night\+flower"))
    expect(page.locator("#photos .heading")).to_have_text(["Less certain matches"])
    initial_positions = get_tiles(page).evaluate_all(TILE_POSITIONS_SCRIPT)
    assert {"night", "flower"} <= set(served_index[0].get(initial_positions[0][0]).tags)

    page.route("**/search", lambda route: route.fulfill(status=503, json={"detail": "Milvus at /tmp/a.db is busy"}))
    get_tiles(page).first.focus()
    page.keyboard.press("Tab"), page.keyboard.press("Enter")
    expect(page.locator("#failure")).to_have_text("The library didn't answer. Try again.")
    assert get_tiles(page).evaluate_all(TILE_POSITIONS_SCRIPT) == initial_positions
    page.unroute("**/search")
    page.keyboard.press("Enter")
    expect(get_tiles(page).nth(48)).to_be_focused()
    assert get_tiles(page).evaluate_all(TILE_POSITIONS_SCRIPT)[:48] == initial_positions
    page.keyboard.press("ArrowLeft")
    expect(get_tiles(page).nth(47)).to_be_focused()


def test_mobile_page_handles_uploads_markup_and_errors(server_factory, page, image_directory):
    page.set_viewport_size({"width": 360, "height": 700})
    Image.open(image_directory / "001.jpg").resize((4000, 200)).save(
        "a panorama with a very long name indeed" * 3 + ".jpg"
    )
    with server_factory() as url:
        page.goto(url)
        expect(get_tiles(page)).to_have_count(48)
        for event_type, filename in (("drop", "002.jpg"), ("paste", "003.jpg")):
            page.evaluate(DISPATCH_FILE_EVENT_SCRIPT, [list((image_directory / filename).read_bytes()), event_type])
            expect(get_tiles(page).first).to_contain_text(filename)
        page.evaluate(DISPATCH_FILE_EVENT_SCRIPT, [[1, 2, 3], "drop"])
        expect(page.get_by_role("alert")).to_contain_text("is not a photo that can be read")
        assert submit_search(page, "boat").keys() >= {"image", "text"}
        second_page = page.context.new_page()
        second_page.goto(page.url)
        expect(second_page.get_by_role("alert")).to_contain_text("which a link can't carry")
        page.go_back(), page.reload()
        expect(get_tiles(page).first).to_contain_text("003.jpg")
        page.set_input_files("#file", next(Path().glob("a panorama*")))
        expect(page.locator("#chips")).to_contain_text("a panorama")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

        page.goto(f"{url}?q=boat+sea")
        get_tiles(page).filter(has_text="<img src=x").click()
        expect(page.locator("#reasons")).to_contain_text("It is tagged boat, sea.")
        expect(page.locator("#editor")).to_be_hidden()
        assert page.evaluate("[window.broken, document.querySelectorAll('img[src=x]').length]") == [None, 0]
        for query, expected_message in {
            "q=boat&tag=none": "No matching record has the tag",
            "q=floweer": "floweer → flower",
            "id=x": "no longer",
        }.items():
            page.goto(f"{url}?{query}")
            expect(page.locator("main")).to_contain_text(expected_message)
            assert not JARGON_PATTERN.search(page.locator("body").inner_text())
    page.get_by_role("button", name="Search", exact=True).click()
    expect(page.get_by_role("alert")).to_contain_text("can't be reached")


def test_page_prompts_for_api_token(server_factory, page):
    with server_factory("--api-token", TOKEN) as url:
        page.goto(f"{url}?q=flower")
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type("“a wrong token”\n")
        expect(page.get_by_role("alert")).to_contain_text("That token is wrong")
        page.reload()
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type(f" {TOKEN}\n")
        expect(get_tiles(page).first.locator("img")).to_have_js_property("naturalWidth", 256)
        assert page.url == f"{url}?q=flower"


@pytest.mark.slow
def test_openapi_examples_succeed(server_factory, page, image_directory):
    with server_factory("--allow-writes", "--api-token", "a-token-that-is-long-enough") as url:
        page.goto(f"{url}docs")
        page.get_by_role("button", name="Authorize").click()
        page.locator(".modal-ux input").fill("a-token-that-is-long-enough")
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Close").click()
        statuses = {}
        for block in page.locator(".opblock").all():
            if "/collection" not in (endpoint := block.locator(".opblock-summary-control").inner_text()):
                block.locator(".opblock-summary-control").click()
                block.get_by_role("button", name="Try it out").click()
                if "/photo" in endpoint:
                    block.locator("input[type=file]").set_input_files(image_directory / "001.jpg")
                with page.expect_response(lambda response: response.request.resource_type == "fetch") as response_info:
                    block.get_by_role("button", name="Execute").click()
                statuses[endpoint] = (
                    response_info.value.status if response_info.value.ok else response_info.value.text()
                )
                block.locator(".opblock-summary-control").click()
        assert statuses == dict.fromkeys(statuses, 200)
        assert len(statuses) == 26
