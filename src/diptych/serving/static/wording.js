// The server's messages are written for commands and programs. Here they get the words of the page.

const FIELDS = {
  text: "The text", where: "The filter", labels: "The list of labels", choices: "The list of answers", image: "The image",
  messages: "The conversation", parts: "The message", region: "The region of the map", names: "The list of classes",
  name: "The name", to: "The name", label: "The class", ids: "The image's address", id: "The image's address",
};
const REWORDINGS = [
  [/^([a-z_]+(?:\.\w+)*): (.*)/s, (_, place, problem) => fieldProblem(place.split("."), problem)],
  [/(^|\. )--where/g, "$1A filter"],
  [/--where/g, "the filter"],
  [/ \(--[a-z-]+\)/g, ""],
  [/[Rr]un `diptych index` again/g, (words) => `${words[0] === "R" ? "I" : "i"}ndex the images again`],
  [/an --index/g, "an index that this model has made"],
  [/was trained with --painter/g, "generates images"],
  [/Shorten it, raise --max-context.*/g, "Shorten it."],
  [/the image that was sent/g, "the image"],
];
const FLAG = /(?<![\w'"-])--[a-z][a-z-]*/;

function fieldProblem(steps, problem) {
  const field = FIELDS[steps.findLast((step) => step in FIELDS)] ?? "A setting";
  const most = problem.match(/at most (\d+) (character|item)/);
  if (most) return `${field} is too long. It may have ${Number(most[1]).toLocaleString("en")} ${most[2]}s.`;
  return `${field} ${/at least 1 /.test(problem) ? "is empty" : "cannot be used"}.`;
}

export function inPageWords(message) {
  const reworded = REWORDINGS.reduce((text, [pattern, words]) => text.replace(pattern, words), message);
  // Advice to give a flag is of no use here.
  const [first, ...others] = reworded.split(/(?<=\.) (?=[A-Z])/);
  const kept = [first.replace(new RegExp(FLAG, "g"), (flag) => flag.slice(2).replaceAll("-", " "))];
  return [...kept, ...others.filter((sentence) => !FLAG.test(sentence))].join(" ");
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : noun.endsWith("s") ? "es" : "s"}`;
export const fileName = (path) => path.split(/[\\/]/).pop();
