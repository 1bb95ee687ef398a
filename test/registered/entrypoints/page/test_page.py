"""The page at /, in Chromium, on real servers."""

import itertools
import json
import random
import re

import pytest
from playwright.sync_api import Error, expect

from support.browser import running_browser, visiting
from support.ci_register import register_cpu_ci, run_file
from support.server import running_server
from support.tiny_models import write_model

register_cpu_ci(est_time=45, suite="base-b-test-cpu")

QUESTION = "Repeat exactly: the quick brown fox jumps over the lazy dog."
KEY = "open-sesame"


@pytest.fixture(scope="module")
def browser():
    with running_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def server():
    with running_server("--speculative-algorithm", "EAGLE3", "--context-length", 160) as server:
        yield server


@pytest.fixture
def page(browser, server):
    with visiting(browser, server.url) as page:
        yield page


@pytest.fixture(scope="module")
def answered(browser, server):
    """For tests that only look: a page, its answer to QUESTION, and what the server counted."""
    with visiting(browser, server.url) as page:
        before = server.state()
        answer = send(page, QUESTION)
        after = server.state()
        yield page, answer, [after[name] - before[name] for name in ("rounds", "round_tokens")]


def send(page, message, schema=None):
    """Returns the answer's element once it has ended."""
    answer = page.locator(".answer").nth(page.locator(".answer").count())
    if schema:
        page.get_by_label("JSON", exact=True).check()
        page.get_by_label("JSON schema").fill(json.dumps(schema))
    page.get_by_label("Message").fill(message)
    page.keyboard.press("Enter")
    expect(answer.get_by_role("status")).not_to_be_empty()
    return answer


def text_of(answer):
    return answer.locator(".tokens").text_content()


def origins_of(elements):
    return elements.evaluate_all("all => all.map(one => one.dataset.origin)")


def api_text(server, *turns):
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": next(roles), "content": turn} for turn in turns]
    reply = server.json("/v1/chat/completions", {"messages": messages, "temperature": 0})
    return reply["choices"][0]["message"]["content"]


def test_a_conversation_has_the_text_of_the_api(page, server):
    question, follow_up = "What is the capital of France?", "And of Italy?"
    first = text_of(send(page, question))
    assert first == api_text(server, question)
    assert text_of(send(page, follow_up)) == api_text(server, question, first, follow_up)


def test_a_click_on_a_token_shows_the_tree_that_gave_it(answered):
    page, answer, _ = answered
    rounds = answer.locator("[data-round]").all()
    accepted = rejected = 0
    for index, round in enumerate(rounds[1:-1], 1):
        tokens = round.locator("[data-origin]")
        tokens.last.click()
        expect(page.locator("#round-title")).to_have_text(f"Round {index} of {len(rounds) - 1}")
        kept = page.locator('#tree g[data-fate="kept"]')
        labels = "".join(kept.locator("text").all_text_contents())
        assert re.sub(r"[·↵]", "", labels) == re.sub(r"\s", "", round.text_content())
        *drafters, last = origins_of(tokens)
        assert origins_of(kept) == [*drafters, last]
        assert last == "target"
        assert set(drafters) <= {"head", "ngram"}
        accepted += len(drafters)
        rejected += page.locator('#tree g[data-fate="rejected"]').count()
    assert accepted
    assert rejected


def test_the_keyboard_steps_through_the_rounds(answered):
    page, answer, _ = answered
    last = answer.locator("[data-round]").count() - 1
    answer.locator(".tokens").focus()
    for key, index in [("Home", 0), ("ArrowLeft", 0), ("ArrowRight", 1), ("End", last)]:
        page.keyboard.press(key)
        expect(answer.locator(".chosen")).to_have_attribute("data-round", str(index))
    page.get_by_role("slider").press("ArrowLeft")
    expect(page.get_by_role("slider")).to_have_attribute("aria-valuenow", str(last - 1))


def test_the_figures_agree_with_the_servers_own_counts(answered, server):
    page, answer, (rounds, tokens) = answered
    expect(answer).to_contain_text(f"{tokens + 1} tokens from {rounds + 1} passes")
    shown = re.search(r"(\d+\.\d\d) tokens a round", page.locator("#speed").inner_text())
    assert float(shown[1]) == pytest.approx(tokens / rounds, abs=0.006)
    titles = page.locator("#depths li").evaluate_all("all => all.map(one => one.title)")
    by_depth = [int(re.search(r"accepted in (\d+)", title)[1]) for title in titles]
    lengths = [r.locator("[data-origin]").count() for r in answer.locator("[data-round]").all()]
    assert by_depth == [sum(n > depth for n in lengths) for depth in range(1, len(by_depth) + 1)]
    expect(page.locator("#speed")).to_contain_text("estimated")
    expect(page.locator('#times dl [data-part="verify"]')).to_contain_text(" ms")
    cached = server.state()["cached_slots"]
    expect(page.locator('#kv [data-part="cached"] dd')).to_have_text(f"{cached:,}")


def test_a_sampled_answer_is_the_same_when_rerun_without_speculation(page, server):
    page.get_by_label("Temperature").fill("0.7")
    answer = send(page, "Describe a fox.", {"type": "string", "minLength": 30, "maxLength": 40})
    before = server.state()
    answer.get_by_role("button", name="Rerun without speculation").click()
    expect(page.locator("#speed")).to_contain_text("measured")
    expect(answer).to_contain_text("the same text")
    after = server.state()
    assert after["rounds"] - before["rounds"] == after["round_tokens"] - before["round_tokens"] > 0


def test_markup_stays_text(page):
    markup = "<img src=x onerror=alert(1)></span><script>alert(2)</script>&amp; 🦅青"
    answer = send(page, markup, {"const": markup})
    assert json.loads(text_of(answer)) == markup
    assert page.locator(".question").text_content() == markup
    assert "grammar" in origins_of(answer.locator("[data-origin]"))
    answer.locator(".tokens").press("Home")
    for _ in answer.locator("[data-round]").all():
        page.keyboard.press("ArrowRight")
        assert page.locator("main img, main script").count() == 0


def test_the_browser_refuses_to_make_markup_from_a_string(browser, server):
    with browser.new_page() as page:
        page.goto(server.url)
        with pytest.raises(Error, match="TrustedHTML"):
            page.evaluate("() => { document.body.innerHTML = '<i>'; }")


def test_visitors_share_nothing(browser, page, server):
    def newly_cached(page):
        before = server.state()["cached_slots"]
        send(page, "Name a fox.", {"const": "fox"})
        return server.state()["cached_slots"] - before

    first = newly_cached(page)
    with visiting(browser, server.url) as other:
        expect(other.locator("#server")).to_contain_text("EAGLE3")
        assert "fox" not in other.content()
        assert newly_cached(other) == first > 0
    page.get_by_role("button", name="New chat").click()
    assert newly_cached(page) == 0


def test_a_refusal_is_shown_and_the_message_can_be_sent_again(page):
    long_message = "word " * 200
    expect(send(page, long_message)).to_contain_text("prompt is too long")
    expect(page.get_by_label("Message")).to_have_value(long_message)
    expect(send(page, "Hi", {"type": "nonsense"})).to_contain_text("json_schema")
    assert text_of(send(page, "Hi", {"const": 1})) == "1"


def test_stop_ends_the_request(page, server):
    # The click comes from inside the page, since a short answer could end before ours arrived.
    page.evaluate("""() => new MutationObserver(() => {
        if (document.querySelector(".tokens span")) document.getElementById("stop").click();
    }).observe(document.getElementById("transcript"), {childList: true, subtree: true})""")
    expect(send(page, "Tell a long story.")).to_contain_text("Stopped")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    server.assert_no_slot_leaks()


def test_a_narrow_dark_screen(browser, server):
    screen = {"viewport": {"width": 340, "height": 640}, "color_scheme": "dark"}
    with visiting(browser, server.url, **screen) as page:
        send(page, QUESTION)
        for selector in "html", "#tree", "#transcript":
            assert page.locator(selector).evaluate("it => it.scrollWidth <= it.clientWidth")
        colour = page.locator("body").evaluate("it => getComputedStyle(it).backgroundColor")
        assert max(map(int, re.findall(r"\d+", colour))) < 64


def test_nodes_never_overlap_and_edges_never_cross(answered):
    page, *_ = answered
    draw, trees = random.Random(0), []
    for size in [*range(1, 49)] * 4:
        parents = [0] + [draw.randrange(max(0, node - 8), node) for node in range(1, size)]
        path = [draw.randrange(size)]
        while path[0]:
            path.insert(0, parents[path[0]])
        trees.append([[{"parent": parent} for parent in parents], path[1:]])
    layouts = page.evaluate(
        """async trees => {
            const {placeNodes} = await import("./page/static/tree_layout.js");
            return trees.map(tree => placeNodes(...tree));
        }""",
        trees,
    )
    for (nodes, path), places in zip(trees, layouts, strict=True):
        assert len({(place["depth"], place["row"]) for place in places}) == len(nodes)
        assert [node for node, place in enumerate(places) if place["row"] == 0] == [0, *path]
        edges = [(places[n["parent"]], place) for n, place in zip(nodes, places, strict=True)]
        for (a, b), (c, d) in itertools.combinations(edges[1:], 2):
            assert b["depth"] != d["depth"] or (a["row"] - c["row"]) * (b["row"] - d["row"]) >= 0


@pytest.mark.slow
def test_a_server_with_a_key_and_no_speculation(browser, tmp_path):
    flags = ("--api-key", KEY, "--context-length", 64, "--served-model-name", "<b>tiny</b>")
    with (
        running_server(*flags, model=write_model(tmp_path)) as server,
        visiting(browser, server.url) as page,
    ):
        assert server.request("/page/chat", {}, headers={})[0] == 401
        for key, hint in [("wröng", "--api-key"), (KEY, "refused")]:
            expect(page.get_by_role("dialog")).to_contain_text(hint)
            page.get_by_label("API key", exact=True).fill(key)
            page.keyboard.press("Enter")
        expect(page.locator("#notice")).to_contain_text("does not speculate")
        expect(page.locator("#server")).to_contain_text("<b>tiny</b>")
        answer = send(page, "hello")
        assert set(origins_of(answer.locator("[data-origin]"))) == {"target"}
        assert text_of(answer) == api_text(server, "hello")
        expect(page.locator("#round-summary")).to_contain_text("Nothing was drafted")
        expect(answer.get_by_role("button")).to_be_hidden()
        server.process.terminate()
        server.process.wait(60)
        expect(send(page, "again")).to_have_text("The server does not answer.")
        expect(page.get_by_label("Message")).to_have_value("again")


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
