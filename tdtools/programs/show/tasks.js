
// Shows the data of html.py and register_data.py. Text enters the page only as text nodes.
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

  const CONDITION = /^(.*?)([!<>=]?=|<|>)(.+)$/;
  const COMPARISONS = {
    "=": (a, b) => a == b, "==": (a, b) => a == b, "!=": (a, b) => a != b, "<": (a, b) => a < b,
    "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b,
  };
  const termsOf = (text) => text.toLowerCase().replace(/\s*(!=|<=|>=|=|<|>)\s*/g, "$1").match(/"[^"]*"|\S+/g) ?? [];
  const wild = (word) => word.replace(/[\\^$.+()[\]{}|]/g, "\\$&").replace(/\*+/g, ".*").replace(/\?/g, ".");

  // Returns a test of a name. A block may be left out, and an array's lanes or a range of them given.
  function nameTest(name) {
    const [, array = name, first = 0, last = Infinity] = /^(.*)\[(\d+)-(\d+)]$/.exec(name) ?? [];
    const pattern = new RegExp(`^(?:\\w+\\.)?${wild(array)}(?:\\[(\\d+)])?$`, "i");
    return (each) => {
      const [isMatch, lane = 0] = pattern.exec(each) ?? [];
      return isMatch && +lane >= first && +lane <= last;
    };
  }

  // Returns a test of a task that reads a condition as `query --where` does, or a string for a mistake.
  function conditionTest([, name, operator, given]) {
    const compare = COMPARISONS[operator];
    if (name == "task") return /^\d+$/.test(given) ? (task) => compare(task.index, +given) : "A task's index is a whole number.";
    if (name == "operation") {
      if (/[<>]/.test(operator)) return "An operation takes only = or !=.";
      const whole = new RegExp(`(?<!\\w)${wild(given)}(?!\\w)`, "i");
      return (task) => compare(whole.test(texts[task.operation]), true);
    }
    const isNamed = nameTest(name);
    const among = (fieldsOf) => words.flatMap((word, id) => fieldsOf(word)
      .filter((field) => [field.name, ...field.aliases].some(isNamed))
      .map((field) => {
        const label = Object.keys(field.meanings).find((key) => field.meanings[key].toLowerCase() == given);
        const isFloat = /^fp\d+$/.test(field.unit) && !given.startsWith("0x");
        const wanted = +(isFloat || !isNaN(given) ? given : label);
        const meets = (number) => number != null && compare(isFloat ? +field.meanings[number] : number, wanted);
        return { id, wanted, written: columns[field.values].map(meets), unwritten: meets(field.default) };
      }));
    // A field outranks a whole register of the same name.
    const plain = among((word) => word.fields);
    const named = plain.length ? plain : among((word) => (word.fields.length ? [{ ...word, values: word.raws, aliases: [], meanings: {} }] : []));
    const fields = named.filter((field) => !isNaN(field.wanted));
    const heads = layouts.map((layout) => layout.heads.filter(([, each]) => isNamed(each)));
    if (!fields.length && !heads.flat().length) return named.length ? `${name} has no value ${given}.` : `No field is named ${name}.`;
    const placed = layouts.map((layout) => fields.map((field) => layout.words.indexOf(field.id)));
    return ({ layout, row }) => heads[layout].some(([, , number]) => compare(number, +given))
      || placed[layout].some((at, n) => (at < 0 ? fields[n].unwritten : fields[n].written[row[at]]));
  }

  function termTest(term) {
    const isWhole = /^".*"$/.test(term);
    const pattern = new RegExp(isWhole ? `^${wild(term.slice(1, -1))}$` : wild(term), "i");
    const inText = (task) => `${task.index}` == term || (task.texts ??= [
      work(task), texts[task.operation], texts[task.procedure], texts[task.lanes?.format] ?? "", ...layersOf(task),
      ...remarksOf(task).flatMap(([severity, title]) => [severity ?? "", texts[title]]),
    ]).some((text) => pattern.test(text));
    const condition = !isWhole && CONDITION.exec(/^0x[\da-f]+$/.test(term) ? `*=${term}` : term);
    const test = condition ? conditionTest(condition) : inText;
    // A layer's name may look like a condition.
    return typeof test == "string" && tasks.some(inText) ? inText : test;
  }

  function search() {
    const tests = termsOf(byId("search").value).map(termTest);
    const mistake = tests.find((test) => typeof test == "string");
    listed = mistake ? [] : tasks.filter((task) => tests.every((test) => test(task)));
    byId("matches").value = mistake ?? `${grouped(listed.length)} of ${grouped(tasks.length)} listed`;
    list.firstChild.style.height = `${listed.length * ROW_HEIGHT}px`;
    list.scrollTop = 0;
    drawList();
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
      const run = { word, at, values, array, last: +element, raw: at == null ? "" : digits(columns[word.raws][row[at]], 8), offsets: at == null ? "" : offsetText(at) };
      const before = runs.at(-1);
      if (array && before?.array == array && before.last + 1 == run.last && `${before.values.map(([, n]) => n)}` == `${values.map(([, n]) => n)}` && before.raw == run.raw) {
        Object.assign(before, { last: run.last, range: `-${element}]`, offsets: `${before.offsets} ${run.offsets}` });
      } else runs.push(run);
    }
    return runs;
  }

  function drawRegisters() {
    if (!chosen) return;
    const patterns = termsOf(byId("names").value).map((term) => new RegExp(wild(term), "i"));
    const showsAll = byId("defaults").checked || patterns.length;
    let hidden = 0;
    let above;
    const body = runsOf(chosen).flatMap(({ word, at, values, raw, offsets, range }) => values
      .filter(([field, number]) => showsAll || (at != null && number != (field.default ?? 0)) || !++hidden)
      .filter(([field]) => patterns.every((each) => each.test([field.name, word.name, word.address, offsets, field.description].join(" "))))
      .map(([field, number], n) => {
        const meaning = field.meanings?.[number] ?? (number >= 10 && grouped(number));
        const evidence = field.evidence && field.evidence != "file" && `(${field.evidence})`;
        const description = [field.description, evidence].filter(Boolean).join(" ");
        const isRepeated = field.name.endsWith("]") && description == above;
        above = description;
        const isDefault = number != null && number === field.default;
        return html("tr", { class: n ? "" : "first" },
          html("td", {}, !n && (at == null ? dim("not written") : [raw, " ", dim(offsetText(at))])),
          html("td", {}, dim(field.bits)),
          html("td", { title: [word.name, word.address].join(" ") }, range ? field.name.replace("]", range) : field.name),
          html("td", {}, number == null ? "-" : hex(number), " ", dim([meaning, field.unit, isDefault && "default"].filter(Boolean).join(" "))),
          html("td", {}, !isRepeated && small(description)));
      }));
    byId("fields").replaceChildren(...body);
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
    if (hadFocus) panel.focus({ preventScroll: true });
    if (panel.getBoundingClientRect().top < 0) panel.scrollIntoView();
    byId("registers").hidden = !chosen;
    const top = listed.indexOf(chosen) * ROW_HEIGHT;
    // The list may reach below the window's edge.
    const visible = Math.min(list.clientHeight, innerHeight - list.getBoundingClientRect().top);
    if (top >= 0) list.scrollTop = Math.min(top, Math.max(list.scrollTop, top + 2 * ROW_HEIGHT - visible));
    drawList();
    drawRegisters();
  }

  function follow() {
    const index = +(/\d+/.exec(location.hash)?.[0] ?? tasks[0]?.index ?? 0);
    if (index !== chosen?.index) choose(index);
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
  byId("overview").addEventListener("click", ({ target }) => {
    if (!target.matches("button")) return;
    byId("search").value = `"${target.textContent}"`;
    search();
    list.focus();
    if (listed.length) location.hash = `task-${listed[0].index}`;
  });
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
