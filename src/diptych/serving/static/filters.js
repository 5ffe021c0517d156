// Filters, built from an index's own columns and types. Each is a condition in the syntax of `diptych search --where`.

import { call, withQuery } from "./api.js";
import { button, element, offer } from "./parts.js";

const TYPED = "\n"; // in place of a column's name
const quoted = (text) => `'${text.replaceAll("'", "''")}'`;
const labelled = (title, field) => element("label", {}, title, field);

function rangeOf({ name, kind, least, greatest }) {
  const end = (placeholder) => element("input", { type: kind, step: "any", placeholder: placeholder ?? "" });
  const [from, to] = [end(least), end(greatest)];
  const titles = kind === "date" && least ? [`From (first: ${least})`, `To (last: ${greatest})`] : ["From", "To"];
  // With a fourth decimal, 1.250 cannot be a thousand and more.
  const plain = ({ value }) => (/\.\d{3}$/.test(value) ? `${value}0` : value);
  return {
    fields: [labelled(titles[0], from), labelled(titles[1], to)],
    condition: () => [from.value && `${name}>=${plain(from)}`, to.value && `${name}<=${plain(to)}`].filter(Boolean).join(" and "),
  };
}

function truthOf({ name }) {
  const value = element("select", {}, new Option("true"), new Option("false"));
  return { fields: [labelled("Value", value)], condition: () => `${name}=${value.value}` };
}

function textOf({ name, values }) {
  const tests = [["is", "="], ["is not", "!="], ["contains", "~"]];
  const test = element("select", {}, ...tests.map(([title, sign]) => new Option(title, sign)));
  const value = element("input");
  value.setAttribute("list", "values");
  const known = element("datalist", { id: "values" }, ...values.map((text) => new Option(text)));
  return { fields: [labelled("Test", test), labelled("Value", value), known], condition: () => name + test.value + quoted(value.value) };
}

function typed() {
  const text = element("input", { placeholder: "price>10 price<20" });
  return { fields: [labelled("Condition", text)], condition: () => text.value.trim() };
}

// `change` gets the new list of conditions.
export function filterBar(form, change, say) {
  const { column, add } = form.elements;
  const [values, chips] = [form.querySelector(".values"), form.querySelector(".chips")];
  let index = null;
  let conditions = [];
  let builder = null;

  function use(made) {
    builder = made;
    values.replaceChildren(...(made?.fields ?? []));
    add.hidden = !made;
  }

  column.onchange = async () => {
    const name = column.value;
    use(name === TYPED ? typed() : null);
    if (!name || name === TYPED) return;
    try {
      const described = await call(withQuery("column", { index, name }));
      if (name === column.value) use({ number: rangeOf, date: rangeOf, boolean: truthOf, text: textOf }[described.kind](described));
    } catch (error) {
      say(error.message, true);
    }
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    const condition = builder?.condition();
    if (!condition) return say("Give a value to filter by.", true);
    column.value = "";
    column.focus();
    use(null);
    change([...new Set([...conditions, condition])]);
  };

  return {
    offer({ name, columns }) {
      index = name;
      offer(column, [["", "nothing"], ...columns, ...(columns.length ? [[TYPED, "a typed condition…"]] : [])]);
      if (!column.value) use(null);
    },
    show(active) {
      conditions = active;
      chips.replaceChildren(...active.map((condition) => {
        const remove = () => {
          column.focus();
          change(active.filter((other) => other !== condition));
        };
        return button(`${condition} ✕`, remove, { ariaLabel: `Remove the filter ${condition}` });
      }));
    },
  };
}
