
// Shows the data of html.py and register_data.py. Text enters the page only as text nodes.
// It follows filter.js and numbers.js in one script.
(async () => {
  const byId = (id) => document.getElementById(id);
  let json = byId("data").textContent;
  if (json[0] != "{") {
    const packed = atob(json);
    const bytes = new Uint8Array(packed.length);
    for (let at = 0; at < bytes.length; at++) bytes[at] = packed.charCodeAt(at);
    json = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).text();
  }
  const { tasks, texts, remarks, edges, tables, scales, laneCount, rows, layouts, words, columns } = JSON.parse(json);
  const ROW_HEIGHT = 46;
  const MIN_TASK_HEIGHT = 200;
  const MAX_LINKS = 12;
  const list = byId("list");
  const byIndex = new Map(tasks.map((task) => [task.index, task]));
  tasks.forEach((task, at) => ([task.layout, task.row] = rows[at]));
  for (const column of columns) for (let at = 1; at < column.length; at++) column[at] += column[at - 1];
  let listed = tasks;
  let chosen;

  // Elements and numbers

  const maker = (create) => (tag, attributes, ...children) => {
    const element = create(tag);
    for (const name in attributes) element.setAttribute(name, attributes[name]);
    for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
    return element;
  };
  const html = maker((tag) => document.createElement(tag));
  const svg = maker((tag) => document.createElementNS(document.querySelector("svg").namespaceURI, tag));
  const dim = (text) => html("span", { class: "dim" }, text);
  const small = (text) => html("small", {}, text);
  const digits = (number, width) => number.toString(16).padStart(width, "0");
  const hex = (number) => (number < 10 ? `${number}` : `0x${digits(number)}`);
  const grouped = (number) => number.toLocaleString("en");
  const offsetText = (position) => `TD+0x${digits(4 * position, 3)}`;
  const work = (task) => `${texts[task.operation]}, ${texts[task.shapes]}`;
  const remarksOf = (task) => task.remarks.map((remark) => remarks[remark]);
  const layersOf = (task) => task.layers.map((layer) => texts[layer]);

  // Searching

  const OPERATOR = /[=!<>]+/;
  // An operation has spaces, so it reaches to the next condition or quoted term.
  const SEARCH_TERM = new RegExp(String.raw`operation[=!]+.*?(?=\s+\S*[=!<>"]|\s*$)|${TERM.source}`, "gi");
  const COMPARISONS = {
    "=": (a, b) => a == b, "==": (a, b) => a == b, "!=": (a, b) => a != b, "<": (a, b) => a < b,
    "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b,
  };
  // For each unit of floats: its width, the number that some bits are, and the nearest that it holds.
  const FLOATS = {
    fp32: { width: 32, decode: (bits) => new Float32Array(Uint32Array.of(bits).buffer)[0], round: Math.fround },
    fp16: {
      width: 16,
      decode(bits) {
        const [sign, exponent, fraction] = [bits & 0x8000 ? -1 : 1, (bits >> 10) & 31, bits & 1023];
        if (exponent == 31) return fraction ? NaN : sign * Infinity;
        return sign * (exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24);
      },
      round(number) {
        // A sum with this has the steps of an fp16 of that size, and a tie goes to the even one.
        const large = 1.5 * 2 ** (Math.max(Math.floor(Math.log2(Math.abs(number))), -14) + 42);
        return Math.abs(number) < 65520 ? number + large - large : Infinity;
      },
    },
  };
  const fields = words.flatMap((word, id) => word.fields.map((field) => ({ ...field, id })));
  const byName = new Map(fields.flatMap((field) => field.names.map((name) => [name, field])));

  class Unreadable extends Error {}
  const refuse = (reason) => { throw new Unreadable(reason); };

  // Returns the field of a name, or the lanes of an array or of a range of them.
  function fieldsNamed(name) {
    const lanes = [];
    while (byName.has(`${name}[${lanes.length}]`)) lanes.push(byName.get(`${name}[${lanes.length}]`));
    if (lanes.length) return lanes;
    const [, array, first, last] = /^(.*)\[(\d{1,3})-(\d{1,3})]$/.exec(name) ?? [];
    const names = +first <= +last ? span(first, last).map((lane) => `${array}[${lane}]`) : [name];
    if (names.every((each) => byName.has(each))) return names.map((each) => byName.get(each));
    const meant = fields.filter((field) => field.name.endsWith(`.${name}`)).map((field) => field.name);
    return refuse(meant.length > 1 ? `${name} is ambiguous; write ${meant.join(" or ")}` : `no field is named ${name}`);
  }

  function floatFor({ name, unit }, given) {
    const { width, decode, round } = FLOATS[unit];
    if (/^0x[\da-f]+$/i.test(given) && +given < 2 ** width) return decode(+given);
    if (/^0*[1-9]\d*$/.test(given)) refuse(`${name} is a float; write ${given}.0, or its bits in hex`);
    const number = /^-?\d*\.?\d+(e[-+]?\d+)?$/i.test(given) ? round(+given) : NaN;
    return isFinite(number) && (number || !+given) ? number : refuse(`${name} takes a number that fits an ${unit}`);
  }

  function integerFor({ name, labels }, given) {
    const exact = labels.find(([label]) => label == given);
    const [, minus, digits] = /^(-(?!0\d))?(\d+|0x[\da-f]+)$/i.exec(given) ?? [];
    if (digits && !exact) return minus ? -digits : +digits;
    const label = exact ?? labels.find(([each]) => each.toLowerCase() == given.toLowerCase());
    return label ? label[1] : refuse(`${name} takes ${["an integer", ...labels.map(([each]) => each)].join(" or ")}`);
  }

  // Returns a test of whether any of these fields holds a number that passes the test made for it.
  function anyField(among, testFor) {
    const results = among.map((field) => {
      const meets = testFor(field);
      return { written: columns[field.values].map(meets), unwritten: field.default != null && meets(field.default) };
    });
    const placed = layouts.map((layout) => among.map((field) => layout.words.indexOf(field.id)));
    return ({ layout, row }) => placed[layout].some((at, n) => (at < 0 ? results[n].unwritten : results[n].written[row[at]]));
  }

  // Returns a test that selects the tasks of `query --where`, or else refuses the condition.
  function conditionTest(term) {
    const [, name, operator, given] = /^([^=!<>"']+)([=!<>]+)([^=!<>"']+)$/.exec(term) ?? [];
    const compare = COMPARISONS[operator] ?? refuse("write a name, one of = != < <= > >= and a value, without quotes");
    if (name == "task") return /^\d+$/.test(given) ? (task) => compare(task.index, +given) : refuse("a task's index is a whole number");
    if (name == "operation") {
      if (/[<>]/.test(operator)) refuse("an operation takes only = or !=");
      const whole = new RegExp(`(?<!\\w)${literal(given)}(?!\\w)`, "i");
      return (task) => compare(whole.test(texts[task.operation]), true);
    }
    return anyField(fieldsNamed(name), (field) => {
      const float = FLOATS[field.unit];
      const wanted = float ? floatFor(field, given) : integerFor(field, given);
      return (number) => compare(float ? float.decode(number) : number, wanted);
    });
  }

  const textOf = (task) => (task.text ??= [
    work(task), texts[task.operation], texts[task.procedure], texts[task.lanes?.format], ...layersOf(task),
    ...remarksOf(task).flatMap(([severity, title]) => [severity, texts[title]]),
  ].join("\n"));

  function searchTest(term) {
    if (/^0x[\da-f]+$/i.test(term)) return anyField(fields, () => (number) => number == +term);
    const matches = termTest(term);
    const inText = (task) => `${task.index}` == term || matches(textOf(task), `${task.index}`);
    // In quotes, a layer's name may look like a condition.
    const isText = !OPERATOR.test(term) || (term[0] == '"' && tasks.some(inText));
    return isText ? inText : conditionTest(term);
  }

  function search() {
    const terms = byId("search").value.replace(/("[^"]*")|\s*([=!<>]+)\s*/g, "$1$2").match(SEARCH_TERM) ?? [];
    let mistake;
    listed = tasks;
    for (const term of terms) {
      try {
        listed = listed.filter(searchTest(term));
      } catch (error) {
        if (!(error instanceof Unreadable)) throw error;
        mistake ??= `Cannot read ${term}: ${error.message}.`;
        listed = [];
      }
    }
    byId("matches").value = mistake ?? `${grouped(listed.length)} of ${grouped(tasks.length)} listed`;
    list.firstChild.style.height = `${listed.length * ROW_HEIGHT}px`;
    list.scrollTop = 0;
    showChosenRow();
  }

  // The list, of which only the rows in view exist

  function drawList() {
    const first = Math.max(0, Math.floor(list.scrollTop / ROW_HEIGHT) - 5);
    const inView = listed.slice(first, first + Math.ceil(innerHeight / ROW_HEIGHT) + 10);
    list.firstChild.replaceChildren(...inView.map((task, n) => {
      const mark = task.remarks.length ? remarksOf(task)[0][0] ?? "unchecked" : "";
      const attributes = {
        id: `row-${task.index}`, href: `#task-${task.index}`, class: mark, style: `top: ${(first + n) * ROW_HEIGHT}px`,
        role: "option", tabindex: -1, "aria-selected": task == chosen, "aria-posinset": first + n + 1, "aria-setsize": listed.length,
      };
      return html("a", attributes, dim(task.index),
        html("div", {}, html("span", {}, texts[task.operation], " ", dim(layersOf(task).join(", "))), mark == "unchecked" ? small("partly checked") : mark && html("b", { class: mark }, mark)),
        html("div", {}, small(texts[task.shapes]), small(texts[task.lanes?.size])));
    }));
    list.setAttribute("aria-activedescendant", `row-${chosen?.index}`);
  }

  function showChosenRow() {
    const top = listed.indexOf(chosen) * ROW_HEIGHT;
    // The list may reach below the window's edge.
    const visible = Math.min(list.clientHeight, innerHeight - list.getBoundingClientRect().top);
    if (top >= 0) list.scrollTop = Math.min(top, Math.max(list.scrollTop, top + 2 * ROW_HEIGHT - visible));
    drawList();
  }

  // The chosen task

  function links(indices) {
    const all = indices.map((index, n) => [n ? ", " : "", byIndex.has(index)
      ? html("a", { href: `#task-${index}`, title: work(byIndex.get(index)) }, `task ${index}`)
      : `task ${index} (not on this page)`]);
    const rest = all.splice(MAX_LINKS);
    return [all, rest.length > 0 && html("details", {}, html("summary", {}, `${grouped(rest.length)} more`), rest.flat().slice(1))];
  }

  function buffers(task) {
    const readers = new Set(edges.flatMap(([writers, others]) => (writers.includes(task.index) ? others : [])));
    const body = task.accesses.map(([port, memory, offset, size, edge, doubt]) => {
      const others = texts[port] == "dst"
        ? readers.size > 0 && ["feeds ", links([...readers].sort((a, b) => a - b))]
        : (edge != null || texts[doubt]) && [edge == null ? "writer: " : "from ", links(edges[edge]?.[0] ?? []), " ", texts[doubt]];
      return html("tr", {}, html("td", {}, texts[port]), html("td", { class: "path" }, texts[memory]),
        [offset == null ? "?" : hex(offset), size == null ? "?" : grouped(size), others].map((cell) => html("td", {}, cell)));
    });
    const heading = ["port", "memory", "offset", "bytes", "tasks"].map((name) => html("th", {}, name));
    return html("table", { id: "buffers", class: "plain" }, html("thead", {}, html("tr", {}, heading)), html("tbody", {}, body));
  }

  // Returns a plot as parts.html draws one. Ticks are pairs of a place in percent and a label.
  function plot([xTitle, yTitle], xTicks, yTicks, marks) {
    const margin = 1.5 + Math.max(0, ...yTicks.map(([, label]) => label.length));
    return [
      html("div", { class: "axis-title" }, yTitle),
      html("div", { class: "plot", style: `padding-left: ${margin}ch` }, svg("svg", { role: "img", "aria-label": `${yTitle}, against ${xTitle}` },
        yTicks.map(([at, label]) => [
          svg("line", { class: "grid", x2: "100%", y1: `${100 - at}%`, y2: `${100 - at}%` }),
          svg("text", { class: "y", x: -6, y: `${100 - at}%`, dy: ".35em" }, label)]),
        xTicks.map(([at, label]) => svg("text", { class: "x", x: `${at}%`, y: "100%", dy: "1.4em" }, label)),
        marks)),
      html("div", { class: "axis-title end" }, xTitle),
    ];
  }
  const figure = (id, title, drawing, caption) => html("figure", { id }, html("h3", {}, title), drawing, html("figcaption", {}, caption));

  function lanesFigure({ caption, scale, cores, sizes, zones }) {
    const { top, ticks, bands } = scales[scale];
    const step = 100 / laneCount;
    const marks = [
      bands.map(([start, height]) => svg("rect", { class: "band", y: `${100 - start - height}%`, width: "100%", height: `${height}%` })),
      sizes.map((size, n) => {
        const height = Math.max((100 * size) / top, 1);
        const place = { x: `${(cores[n] + 0.2) * step}%`, y: `${100 - height}%`, width: `${0.6 * step}%`, height: `${height}%` };
        return svg("rect", { class: zones[size] ?? "clear", ...place }, svg("title", {}, `core ${cores[n]}: ${hex(size)} bytes`));
      }),
    ];
    const xTicks = Array.from({ length: laneCount }, (_, core) => [(core + 0.5) * step, core]).filter(([, core]) => core % Math.ceil(laneCount / 8) == 0);
    return figure("lanes", "Lanes against the notch", plot(["core", "MiB per lane"], xTicks, ticks, marks), `${texts[caption]} A band marks the notch.`);
  }

  function tableFigure({ caption, titles, ticks, knots, used }) {
    const points = (knots ?? []).map((value, knot) => ({ value, knot })).filter(({ value }) => value != null);
    const [low, high] = [Math.min, Math.max].map((extreme) => extreme(...points.map(({ value }) => value)));
    const percent = (value) => (high > low ? (100 * (value - low)) / (high - low) : 50);
    for (const point of points) Object.assign(point, { x: (100 * point.knot) / (knots.length - 1), y: 100 - percent(point.value) });
    const drawing = points.length > 0 && plot(titles,
      ticks.map((label, n) => [(100 * n) / (ticks.length - 1), label]),
      [...new Set([low, (low + high) / 2, high])].map((value) => [percent(value), `${+value.toPrecision(4)}`]),
      [
        svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
          svg("polyline", { class: "curve", points: points.filter(({ knot }) => used.includes(knot)).map(({ x, y }) => `${x},${y}`).join(" ") })),
        points.map(({ value, knot, x, y }) => svg("circle", { class: used.includes(knot) ? "value" : "unused", cx: `${x}%`, cy: `${y}%`, r: 2.5 },
          svg("title", {}, `knot ${knot}: ${value}`))),
      ]);
    return figure("table", "Look-up table", drawing, caption);
  }

  function drawTask(task) {
    const place = `${4 * task.row.length} bytes at ${hex(task.offset)}`;
    const facts = [task.lanes && `${texts[task.lanes.format]}, ${texts[task.lanes.size]}`, task.cycles && `${grouped(task.cycles)} cycle${task.cycles == 1 ? "" : "s"}`, `procedure ${texts[task.procedure]}`, place];
    return [
      html("h2", {}, `Task ${task.index}: ${work(task)}`),
      task.layers.length > 0 && html("p", {}, task.layers.length > 1 ? "Layers " : "Layer ", html("b", {}, layersOf(task).join(", "))),
      html("p", { class: "dim" }, facts.filter(Boolean).join(" \u00b7 ")),
      remarksOf(task).map(([severity, title, message]) => html("div", { class: `finding ${severity ?? "unchecked"}` },
        html("p", {}, severity && html("b", { class: severity }, severity), " ", html("b", {}, texts[title]), ": ", texts[message]))),
      html("h3", {}, "Buffers"), buffers(task),
      html("div", { class: "charts" }, task.lanes && lanesFigure(task.lanes), task.table != null && tableFigure(tables[task.table])),
    ];
  }

  // Returns a task's words and then the unwritten ones. Equal neighbours in an array are one run.
  function runsOf({ layout, row }) {
    const { words: written, heads } = layouts[layout];
    const all = [...written.map((id, at) => [id, at]), ...words.map((_, id) => [id]).filter(([id]) => !written.includes(id))];
    const runs = [];
    for (const [id, at] of all.filter(([id]) => words[id].fields.length)) {
      const word = words[id];
      const values = word.fields.map((field) => [field, at == null ? field.default : columns[field.values][row[at]]]);
      values.push(...heads.filter(([each]) => each == id).map(([, name, number]) => [{ name, default: NaN, description: "From its packet's head" }, number]));
      const [, array, element] = /^(.*)\[(\d+)]$/.exec(word.name) ?? [];
      const lane = { word, offset: at == null ? "" : offsetText(at), names: values.map(([field]) => field.name) };
      const run = { word, at, values, array, last: +element, raw: at == null ? "" : digits(columns[word.raws][row[at]], 8), lanes: [lane] };
      const before = runs.at(-1);
      if (array && before?.array == array && before.last + 1 == run.last && `${before.values.map(([, n]) => n)}` == `${values.map(([, n]) => n)}` && before.raw == run.raw) {
        Object.assign(before, { last: run.last, range: `-${element}]`, lanes: [...before.lanes, lane] });
      } else runs.push(run);
    }
    return runs;
  }

  function drawRegisters() {
    if (!chosen) return;
    const matches = filterOf(byId("names").value);
    const showsAll = byId("defaults").checked || byId("names").value.trim();
    let hidden = 0;
    let above;
    const body = runsOf(chosen).flatMap(({ word, at, values, raw, lanes, range }) => values
      .map(([field, number], n) => {
        const name = range ? field.name.replace("]", range) : field.name;
        const keys = lanes.flatMap((lane) => [lane.names[n], lane.word.name, lane.word.address, lane.offset]);
        return [field, number, name, [name, ...keys, field.description].join("\n")];
      })
      .filter(([field, number]) => showsAll || (at != null && number != (field.default ?? 0)) || !++hidden)
      .filter(([, , , text]) => matches(text, `${chosen.index}`))
      .map(([field, number, name], n) => {
        const meaning = field.meanings?.[number] ?? (number >= 10 && grouped(number));
        const evidence = field.evidence && field.evidence != "file" && `(${field.evidence})`;
        const description = [field.description, evidence].filter(Boolean).join(" ");
        const isRepeated = field.name.endsWith("]") && description == above;
        above = description;
        const isDefault = number != null && number === field.default;
        return html("tr", { class: n ? "" : "first" },
          html("td", {}, !n && (at == null ? dim("not written") : [raw, " ", dim(offsetText(at))])),
          html("td", {}, dim(field.bits)),
          html("td", { title: [word.name, word.address].join(" ") }, name),
          html("td", {}, number == null ? "-" : hex(number), " ", dim([meaning, field.unit, isDefault && "default"].filter(Boolean).join(" "))),
          html("td", {}, !isRepeated && small(description)));
      }));
    byId("fields").replaceChildren(...body);
    keepNumbersWhole(byId("fields"));
    byId("unshown").value = hidden ? `Hidden: ${grouped(hidden)} values that are unwritten, at their default, or 0 where no default is known.` : body.length ? "" : "No value matches.";
    byId("hex").textContent = layouts[chosen.layout].words
      .map((id, at) => `${offsetText(at)}  ${digits(columns[words[id].raws][chosen.row[at]], 8)}  ${(words[id].address ?? "").padEnd(8)}  ${words[id].name}`).join("\n");
  }

  // Choosing

  function choose(index) {
    const panel = byId("task");
    const hadFocus = panel.contains(document.activeElement);
    chosen = byIndex.get(index);
    panel.replaceChildren(html("div", {}, chosen ? drawTask(chosen) : html("h2", {}, `Task ${index} is not on this page.`)));
    keepNumbersWhole(panel);
    if (hadFocus) panel.focus({ preventScroll: true });
    if (panel.getBoundingClientRect().top < 0) panel.scrollIntoView();
    byId("registers").hidden = !chosen;
    showChosenRow();
    drawRegisters();
  }

  // Scrolls down to the task, and keeps the list in view too if the window has room for both.
  function reveal() {
    for (const id of ["explorer", "task"]) {
      if (byId("task").getBoundingClientRect().top > innerHeight - MIN_TASK_HEIGHT) byId(id).scrollIntoView();
    }
    showChosenRow();
  }

  function follow() {
    const [named] = /\d+/.exec(location.hash) ?? [];
    const index = +(named ?? tasks[0]?.index ?? 0);
    if (index !== chosen?.index) choose(index);
    if (named) reveal();
  }

  // A browser ignores a flood of new URLs, so a key that is held sets one only when it is let go.
  let isHeld = false;
  function record() {
    if (isHeld) location.hash = `task-${chosen.index}`;
    isHeld = false;
  }

  function move(event) {
    const at = listed.indexOf(chosen);
    const page = Math.floor(list.clientHeight / ROW_HEIGHT);
    const anywhere = { ArrowDown: at + 1, ArrowUp: at - 1, PageDown: at + page, PageUp: at - page, Enter: at };
    const to = (event.currentTarget == list ? { ...anywhere, Home: 0, End: Infinity } : anywhere)[event.key];
    if (to == null || !listed.length || event.altKey || event.metaKey || event.isComposing) return;
    event.preventDefault();
    choose(listed[Math.max(0, Math.min(to, listed.length - 1))].index);
    byId(`row-${chosen.index}`)?.scrollIntoView({ block: "nearest" });
    isHeld = true;
    if (!event.repeat) record();
  }

  for (const element of [list, byId("search")]) element.addEventListener("keydown", move);
  // The rows are redrawn, so the focus stays with the list itself.
  list.addEventListener("mousedown", (event) => {
    if (event.target.closest("a")) event.preventDefault();
    list.focus({ preventScroll: true });
  });
  list.addEventListener("scroll", drawList);
  byId("search").addEventListener("input", search);
  byId("registers").addEventListener("input", drawRegisters);
  for (const button of document.querySelectorAll("button")) {
    button.addEventListener("click", () => {
      byId("search").value = `"${button.value}"`;
      search();
      list.focus({ preventScroll: true });
      if (listed.length) location.hash = `task-${listed[0].index}`;
      reveal();
    });
  }
  addEventListener("keydown", (event) => {
    if (event.key != "/" || event.target.type == "search") return;
    event.preventDefault();
    byId("search").focus();
    byId("search").select();
  });
  addEventListener("keyup", record);
  addEventListener("resize", drawList);
  addEventListener("hashchange", follow);
  byId("waiting").remove();
  byId("explorer").hidden = false;
  search();
  follow();
})();
