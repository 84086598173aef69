"use strict";

// Users' strings only ever reach the document as text nodes.
function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// One path for a shape. `xy` is x, y, x, y, ... with null for a gap.
function draw([kind, colour, size, dashed], xy, unit) {
  const width = size * unit;
  let d = "";
  for (let i = 0; i < xy.length; i += 2) {
    if (xy[i] === null) continue;
    const joined = kind !== "points" && i > 0 && xy[i - 2] !== null;
    d += (joined ? "L" : "M") + xy[i] + " " + xy[i + 1] + (kind === "points" ? "h0" : "");
  }
  if (kind === "polygon" && d) d += "Z";
  if (kind === "arrow" && xy.length >= 4 && !xy.slice(-4).includes(null)) {
    const [x0, y0, x, y] = xy.slice(-4);
    const angle = Math.atan2(y - y0, x - x0);
    const length = Math.min(4 * width, Math.hypot(x - x0, y - y0) / 2);
    for (const turn of [-0.45, 0.45]) {
      d += `M${x} ${y}l${-length * Math.cos(angle + turn)} ${-length * Math.sin(angle + turn)}`;
    }
  }
  return svg("path", {
    d, stroke: colour, "stroke-width": width, "stroke-linecap": "round", "stroke-linejoin": "round",
    "stroke-dasharray": dashed ? `${2.5 * width} ${2.5 * width}` : "none",
    fill: kind === "polygon" ? colour : "none", "fill-opacity": 0.15,
  });
}

function legendEntry([kind, colour, size, dashed, label]) {
  const xy = { points: [12, 6], polygon: [3, 2, 21, 2, 21, 10, 3, 10] }[kind] ?? [2, 6, 22, 6];
  const sample = draw([kind, colour, Math.min(size, 9), dashed], xy, 1);
  return element("li", svg("svg", { viewBox: "0 0 24 12" }, sample), label);
}

function stepper(root) {
  const find = (selector) => root.querySelector(selector);
  const data = JSON.parse(find("script").textContent);
  const [stage, slider, play] = [".stage > svg", "input", ".play"].map(find);
  let scene, panels, timer = null;

  function show(index) {
    const last = scene.frames.length - 1;
    index = Math.max(0, Math.min(index, last));
    const [shapes, readout] = scene.frames[index];
    const trails = scene.trails.map(([style, xy]) => [style, xy.slice(0, 2 * index + 2)]);
    for (const panel of panels) panel.replaceChildren();
    for (const [style, xy] of [...scene.fixed, ...trails, ...shapes]) {
      panels[data.styles[style].at(-1)].append(draw(data.styles[style], xy, data.unit));
    }
    find(".readout").replaceChildren(
      ...readout.map(([name, value]) => element("div", element("dt", name), element("dd", value))),
    );
    slider.value = index;
    find("output").textContent = `${index} / ${last}`;
    if (index === last) pause();
  }

  function open(next) {
    const atEnd = !scene || slider.value === slider.max;
    scene = next;
    menus.forEach((menu, i) => { menu.value = scene.choice[i]; });
    const { image, size: [width, height], panels: boxes } = data.backgrounds[scene.background];
    // A nested svg whose view is its own box clips shapes to their axes.
    panels = boxes.map(([x, bottom, right, y]) => svg("svg", {
      x, y, width: right - x, height: bottom - y, viewBox: [x, y, right - x, bottom - y].join(" "),
    }));
    stage.setAttribute("viewBox", `0 0 ${width} ${height}`);
    stage.replaceChildren(svg("image", { href: image, width, height }), ...panels);

    const used = [...scene.fixed, ...scene.trails, ...scene.frames.flatMap(([shapes]) => shapes)];
    const labelled = new Map(used.map(([style]) => [data.styles[style][4], data.styles[style]]));
    labelled.delete("");
    find(".legend").replaceChildren(...[...labelled.values()].map(legendEntry));
    slider.max = scene.frames.length - 1;
    show(atEnd ? Infinity : slider.valueAsNumber);
  }

  function pause() {
    clearInterval(timer);
    timer = null;
    play.textContent = "Play";
  }

  const menus = data.selectors.map((label, i) => {
    const choices = [...new Set(data.scenes.map((each) => each.choice[i]))];
    const menu = element("select", ...choices.map((choice) => new Option(choice, choice)));
    if (choices.length > 1 || choices[0]) find(".selectors").append(element("label", label, menu));
    // Where a combination does not exist, take the scene that agrees with most of the menus.
    menu.onchange = () => {
      const agreement = (each) => each.choice.filter((choice, j) => choice === menus[j].value).length;
      const candidates = data.scenes.filter((each) => each.choice[i] === menu.value);
      open(candidates.sort((a, b) => agreement(b) - agreement(a))[0]);
    };
    return menu;
  });

  const move = (by) => { pause(); show(slider.valueAsNumber + by); };
  slider.oninput = () => move(0);
  find(".back").onclick = () => move(-1);
  find(".next").onclick = () => move(1);
  play.onclick = () => {
    if (timer !== null) return pause();
    timer = setInterval(() => show(slider.valueAsNumber + 1), 1000 * data.interval);
    play.textContent = "Pause";
    if (slider.value === slider.max) show(0);
  };
  open(data.scenes[0]);
}

document.querySelectorAll(".stepper").forEach(stepper);
