// Repeats an answer without speculation, to measure the speed-up and to compare the texts.

import { Answer } from "./answer.js";
import { html } from "./dom.js";
import { isRunning, stream } from "./request.js";
import { keepingTheEndInView, reveal } from "./transcript.js";

/** The end of an answer's note: a button, and then what came of pressing it. */
export function rerunControl(view, inspector) {
  const { answer } = view;
  const button = html("button", { type: "button" }, "Rerun without speculation");
  const control = html("span", { class: "rerun" }, button);
  const show = (...parts) => keepingTheEndInView(() => control.replaceChildren(...parts));

  button.onclick = async () => {
    if (isRunning()) return;
    const plain = new Answer({ ...answer.request, speculation: false });
    const progress = html("progress", { max: answer.tokens, value: 0, "aria-label": "Rerun" });
    show("Without speculation: ", progress);
    inspector.select(view);
    const { finish, error } = await stream(plain, () => (progress.value = plain.tokens));
    if (!control.isConnected) return; // a new chat has begun
    if (error) {
      show(html("span", { class: "error" }, `The rerun failed. ${error.message}`), " ", button);
      reveal(view.status);
    } else if (!finish || finish === "abort") {
      show("The rerun was stopped. ", button);
    } else {
      answer.measuredSpeedup = answer.tokensPerSecond / plain.tokensPerSecond;
      show(...verdict(answer, plain));
      inspector.select(view);
    }
  };
  return control;
}

function verdict(answer, plain) {
  const text = html("b", {}, plain.text === answer.text ? "the same text" : "a different text");
  if (!answer.measuredSpeedup) return ["Without speculation: ", text, ", too short to time."];
  return [
    "Without speculation: ",
    text,
    `, at ${plain.tokensPerSecond.toFixed(1)} tokens a second. Speculation ran at `,
    html("b", {}, `${answer.measuredSpeedup.toFixed(1)}×`),
    " that speed.",
  ];
}
