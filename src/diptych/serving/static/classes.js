// The Label tab's classes: a button for each, and the forms that make, rename and import them.

import { catalogue, indexNamed } from "./catalogue.js";
import { button, element, offer } from "./parts.js";
import { commit, onWorkspace, workspace } from "./workspace.js";

export const classNames = () => workspace.classes.map(([name]) => name);

// The rest of the first fitting class appears after the cursor, selected, so that typing on replaces it.
export function completesClasses(field) {
  field.oninput = (event) => {
    const typed = field.value;
    const fitting = classNames().filter((name) => name.toLowerCase().startsWith(typed.toLowerCase()));
    const shortest = fitting.sort((first, second) => first.length - second.length)[0];
    if (event.inputType !== "insertText" || !shortest || field.selectionStart < typed.length) return;
    field.value = typed + shortest.slice(typed.length);
    field.setSelectionRange(typed.length, field.value.length);
  };
  return () => classNames().find((name) => name === field.value.trim())
    ?? classNames().find((name) => name.toLowerCase() === field.value.trim().toLowerCase())
    ?? field.value.trim();
}

// `apply` labels the chosen images. `reload` shows what a change of classes has done to them.
export function classControls(panel, apply, reload) {
  const [making, renaming, importing] = [".making", ".renaming", ".importing"].map((part) => panel.find(part));

  function submits(form, request) {
    form.onsubmit = async (event) => {
      event.preventDefault();
      try {
        const { change, notes } = await commit(...request(form.elements, event.submitter));
        for (const field of form.querySelectorAll("input")) field.value = "";
        await reload();
        panel.say([change ? `Saved: ${change.summary}.` : "Nothing has changed.", ...notes].join(" "));
      } catch (error) {
        panel.say(error.message, true);
      }
    };
  }

  submits(making, ({ names }) => ["classes", { names: names.value.split(/[,，、]/).filter((name) => name.trim()) }]);
  submits(renaming, ({ old, to, remove }, pressed) => ["classes/rename", { name: old.value, to: pressed === remove ? null : to.value }]);
  submits(importing, ({ column }) => ["labels/import", { column: column.value }]);
  onWorkspace(() => {
    const { columns } = indexNamed(catalogue.labelling);
    for (const [form, select, names] of [[renaming, "old", classNames()], [importing, "column", columns]]) {
      offer(form.elements[select], names);
      form.elements[select].closest("label").hidden = false;
      form.hidden = !names.length;
    }
    if (!workspace.classes.length) making.closest("details").open = true;
    const chips = panel.find(".classes");
    const focused = [...chips.children].indexOf(document.activeElement);
    chips.replaceChildren(...workspace.classes.map(([name, count], place) => {
      const made = button(element("bdi", {}, name), () => apply(name), { tabIndex: -1, ariaLabel: `Label as ${name}` });
      if (place < 9) made.prepend(element("kbd", {}, place + 1));
      made.append(element("small", {}, count.toLocaleString("en")));
      return made;
    }));
    chips.children[focused]?.focus();
  });
}
