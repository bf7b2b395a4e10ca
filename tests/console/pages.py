"""What the browser tests do on a page."""

from pathlib import Path

from playwright.sync_api import expect

EXAMPLES = Path(__file__).parents[2] / "examples"
HOSTILE = "<img src=x onerror=alert(1)> \"'&+%41#?é"

# Each colour is painted over those behind it, which also resolves color-mix() and light-dark().
_FAINT_TEXTS = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const luminance = (colours) => {
        for (const colour of colours) {
            canvas.fillStyle = colour;
            canvas.fillRect(0, 0, 1, 1);
        }
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255).map(
            (v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b;
    };
    const behind = (element) =>
        element ? [...behind(element.parentElement), getComputedStyle(element).backgroundColor] : [];
    return [...document.querySelectorAll("body *")].flatMap((element) => {
        const hasText = [...element.childNodes].some((node) => node.data?.trim());
        if (!(hasText || element.placeholder) || !element.checkVisibility()) return [];
        const part = element.placeholder && !element.value ? "::placeholder" : null;
        const style = getComputedStyle(element, part);
        const ink = element instanceof SVGElement ? style.fill : style.color;
        const both = [luminance(behind(element)), luminance([...behind(element), ink])];
        const ratio = (Math.max(...both) + 0.05) / (Math.min(...both) + 0.05);
        return ratio < 4.5 ? [`${element.outerHTML.slice(0, 80)}: ${ratio.toFixed(2)}`] : [];
    });
}"""


def faint_texts(page):
    """Those with a contrast under 4.5:1, in light or in dark."""
    found = []
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        found += [f"{scheme} {text}" for text in page.evaluate(_FAINT_TEXTS)]
    return found


def go(page, name):
    page.evaluate("(name) => location.hash = encodeURIComponent(name)", name)
    expect(page.get_by_role("heading", level=1)).to_have_text(name or "Overview")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def run(page, file=None, **fields):
    """Fill the fields by their labels, choose a file, and press Run. Returns the results."""
    for label, text in fields.items():
        page.get_by_role("textbox", name=label).fill(text)
    if file:
        page.get_by_label("Choose or drop").set_input_files(file)
        if str(file).endswith(".json"):
            expect(page.locator("form textarea").first).to_have_value(file.read_text())
    expect(page.get_by_role("button", name="Run")).to_be_enabled()
    press(page, "Run")
    return page.locator(".results")


def error(page):
    return page.locator("main form .problem")


def next_reading(page):
    page.evaluate("0")  # takes in the events that have queued up, which tell of earlier readings
    for _ in range(2):  # the second reading is asked for once the first has been drawn
        page.wait_for_event("request", lambda request: request.url.endswith("/servables"))
