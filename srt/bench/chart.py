"""A report as an SVG bar chart: a panel for each speed, a bar for each server."""

from xml.etree.ElementTree import Element, SubElement, tostring

from srt.bench.report import Report, describe_workload, printable

_PANELS = {"Decode": "decode_speed", "Prefill": "prefill_speed", "Overall": "overall_speed"}
_MARGIN, _LINE, _LONGEST_BAR, _LETTER = 16, 24, 440, 8  # pixels
_FIRST_COLOUR, _COLOUR = "#8c959f", "#0969da"


def draw_chart(report: Report) -> bytes:
    measured = [(printable(run.name), run.measurement) for run in report.runs if run.measurement]
    bars_start = 2 * _MARGIN + _LETTER * max(len(name) for name, _ in measured)
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif"})
    SubElement(svg, "rect", width="100%", height="100%", fill="white")

    def write(text: str, x: float, line: float, weight: str = "normal") -> None:
        style = {"font-size": "13", "font-weight": weight}
        SubElement(svg, "text", style, x=f"{x:.0f}", y=f"{line * _LINE:.0f}").text = text

    write(describe_workload(report.workload), _MARGIN, line := 1.0)
    for title, field in _PANELS.items():
        speeds = [getattr(measurement, field) or 0 for _, measurement in measured]
        write(f"{title}, tokens a second", _MARGIN, line := line + 1.5, "bold")
        for index, ((name, _), speed) in enumerate(zip(measured, speeds, strict=True)):
            write(name, _MARGIN, line := line + 1)
            length = speed and _LONGEST_BAR * speed / max(speeds)
            box = {"x": bars_start, "y": line * _LINE - 14, "width": length, "height": 18}
            colour = _COLOUR if index else _FIRST_COLOUR
            SubElement(svg, "rect", {key: f"{it:.0f}" for key, it in box.items()}, fill=colour)
            write(f"{speed:.1f}" if speed else "-", bars_start + length + _LETTER, line)
    svg.set("width", str(bars_start + _LONGEST_BAR + 10 * _LETTER))
    svg.set("height", f"{(line + 1) * _LINE:.0f}")
    return bytes(tostring(svg, "utf-8")) + b"\n"
