
// The filter of every page. A row matches if it has every term: part of a line of its text, with *
// and ? as wildcards; a whole line, in quotes; a hex number; a range of lanes; or "task 3".
const TERM = /"[^"]*"|tasks? +\d+(?!\S)|\S+/gi;
const literal = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
const wild = (text) => literal(text).replace(/(\\\*)+/g, ".*").replaceAll("\\?", ".");
const span = (first, last) => Array.from({ length: last - first + 1 }, (_, n) => +first + n);

function patternOf(term) {
  const [, whole] = /^"(.*)"$/.exec(term) ?? [];
  if (whole) return `^${wild(whole)}$`;
  const [, prefix, digits] = /^(td\+|@|)0x0*([\da-f]+)$/i.exec(term) ?? [];
  if (digits) return `${literal(prefix)}0x0*${digits}\\b`;
  const [, array, first, last] = /^(.*)\[(\d{1,3})-(\d{1,3})]$/.exec(term) ?? [];
  return first ? `${wild(array)}\\[(${span(first, last).join("|")})]` : wild(term);
}

// Returns a test of a row's text and of its tasks, which are ranges such as "0-3, 7".
function termTest(term) {
  const [, index] = /^tasks? +(\d+)$/i.exec(term) ?? [];
  const holds = ([, first, last = first]) => +first <= +index && +index <= +last;
  if (index) return (_, tasks = "") => [...tasks.matchAll(/(\d+)(?:-(\d+))?/g)].some(holds);
  const pattern = new RegExp(patternOf(term), "im");
  return (text) => pattern.test(text);
}

function filterOf(typed) {
  const tests = (typed.match(TERM) ?? []).map(termTest);
  return (text, tasks) => tests.every((test) => test(text, tasks));
}

// A row's text is its section's heading, and its data-row or else what it shows.
function filterSections(typed) {
  const matches = filterOf(typed);
  for (const section of document.querySelectorAll("section:has([data-row])")) {
    const rows = [...section.querySelectorAll("[data-row]")];
    for (const row of rows) {
      const text = `${section.firstElementChild.textContent}\n${row.dataset.row || row.textContent}`;
      row.hidden = !matches(text, row.closest("[data-tasks]")?.dataset.tasks);
    }
    section.hidden = rows.every((row) => row.hidden);
  }
  const counted = [...document.querySelectorAll("section [data-row]:not(figure)")];
  const left = counted.filter((row) => !row.hidden);
  document.querySelector("#filter output").value = typed.trim() && `${left.length} of ${counted.length} rows match "${typed}"`;
}

const box = document.querySelector("#filter input");
if (box) {
  box.parentNode.hidden = false;
  box.addEventListener("input", () => filterSections(box.value));
  // A link may lead to a section that the filter hides.
  for (const link of document.links) link.addEventListener("click", () => filterSections((box.value = "")));
}
