
// Shows the rows whose name, offset or section's title has every word typed; * and ? are wild.
const box = document.getElementById("filter");
box?.addEventListener("input", ({ target: { value } }) => {
  const words = value.match(/tasks? +\d+|\S+/gi) ?? [];
  const patterns = words.map((word) => {
    const source = word.replace(/[\\^$.+()[\]{}|]/g, "\\$&").replace(/\*+/g, ".*").replace(/\?/g, ".");
    return new RegExp(/\s/.test(word) ? `${source}\\b` : source, "i");
  });
  const matches = (text) => patterns.every((pattern) => pattern.test(text));
  let shown = 0;
  let all = 0;
  for (const section of document.querySelectorAll("[data-title]")) {
    for (const item of section.querySelectorAll("[data-name]")) {
      item.hidden = !matches(`${section.dataset.title} ${item.dataset.name}`);
    }
    // A section without values, such as a task that one file lacks, is a row itself.
    const rows = [...section.querySelectorAll("tr[data-name]")];
    const left = rows.length ? rows.filter((row) => !row.hidden).length : +matches(section.textContent);
    section.hidden = !left;
    shown += left;
    all += rows.length || 1;
  }
  box.lastElementChild.value = words.length ? `${shown} of ${all} rows match "${value}"` : "";
});
box?.removeAttribute("hidden");
