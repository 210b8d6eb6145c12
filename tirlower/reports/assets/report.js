"use strict";

const all = (root, selector) => [...root.querySelectorAll(selector)];
const buffersOf = (chip) => JSON.parse(chip?.dataset.buffers ?? "[]");

// An arrow leaves the top or bottom of one chip and enters the other's, so that it crosses as little text as it can.
function drawArrow(svg, from, to, name) {
  const origin = svg.getBoundingClientRect();
  const [a, b] = [from, to].map((chip) => chip.getBoundingClientRect());
  const level = Math.abs(a.top - b.top) < a.height;
  const down = b.top > a.top;
  const x0 = a.left + a.width / 2 + 6 - origin.left;
  const x1 = b.left + b.width / 2 - 6 - origin.left;
  const y0 = (level || down ? a.bottom : a.top) - origin.top;
  const y1 = (level || !down ? b.bottom + 2 : b.top - 2) - origin.top;
  const bend = level ? 17 : Math.max(Math.abs(y1 - y0) / 2, 14);
  const [leave, enter] = level ? [1, 1] : down ? [1, -1] : [-1, 1];
  const path = document.createElementNS(svg.namespaceURI, "path");
  const curve = `M${x0},${y0} C${x0},${y0 + leave * bend} ${x1},${y1 + enter * bend} ${x1},${y1}`;
  path.setAttribute("d", `${curve} m-4,${enter * 5} l4,${-enter * 5} l4,${enter * 5}`);
  path.setAttribute("class", name);
  svg.append(path);
}

function setUpKernel(kernel) {
  const details = all(kernel, ".detail");
  const svg = kernel.querySelector(".arrows");
  let current = null;

  function select(detail) {
    current = detail;
    const id = detail.dataset.detail;
    const [chip, earlier, later] = [id, detail.dataset.earlier, detail.dataset.later].map(
      (each) => each && document.getElementById(each) || null,
    );
    for (const other of details) other.hidden = other !== detail;
    for (const each of all(kernel, "[data-sync]")) each.classList.toggle("selected", each.dataset.sync === id);
    for (const each of all(kernel, ".timeline .chip")) {
      each.classList.toggle("earlier", each === earlier);
      each.classList.toggle("later", each === later);
    }
    const involved = [...buffersOf(earlier), ...buffersOf(later)];
    for (const box of all(kernel, ".box")) box.classList.toggle("involved", involved.includes(box.dataset.buffer));
    svg.replaceChildren();
    if (earlier) drawArrow(svg, earlier, chip, "earlier");
    if (later) drawArrow(svg, chip, later, "later");
  }

  kernel.addEventListener("click", (event) => {
    const id = event.target.closest("[data-sync]")?.dataset.sync;
    if (!id) return;
    select(details.find((detail) => detail.dataset.detail === id));
    document.getElementById(id).focus();
  });
  kernel.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step || !current || event.altKey || event.metaKey) return;
    event.preventDefault();
    select(details.at((details.indexOf(current) + step) % details.length));
    document.getElementById(current.dataset.detail).focus();
  });
  for (const box of all(kernel, ".box")) {
    const point = (on) => () => {
      for (const chip of all(kernel, ".access")) {
        chip.classList.toggle("pointed", on && buffersOf(chip).includes(box.dataset.buffer));
      }
    };
    box.addEventListener("mouseenter", point(true));
    box.addEventListener("mouseleave", point(false));
  }
  new ResizeObserver(() => current && select(current)).observe(svg.parentElement);

  // Start with the one in the address, or else with a wait that joins two roles.
  const linked = details.find((detail) => `#${detail.dataset.detail}` === location.hash);
  const first = linked ?? details.find((detail) => detail.dataset.kind === "channel_wait") ?? details[0];
  if (first) select(first);
}

function setUpPasses() {
  const buttons = all(document, "[data-pass]");
  const filter = document.getElementById("pass-filter");
  const unchanged = document.getElementById("show-unchanged");

  function show(chosen) {
    for (const button of buttons) button.classList.toggle("selected", button === chosen);
    for (const diff of all(document, "[data-diff]")) diff.hidden = diff.dataset.diff !== chosen.dataset.pass;
  }

  function narrow() {
    const words = filter.value.trim().toLowerCase();
    for (const button of buttons) {
      const wanted = words || unchanged.checked || button.classList.contains("changed");
      button.parentElement.hidden = !wanted || !button.dataset.name.toLowerCase().includes(words);
    }
  }

  for (const button of buttons) button.addEventListener("click", () => show(button));
  filter.addEventListener("input", narrow);
  unchanged.addEventListener("change", narrow);
  narrow();
  // After a failure, the last change is the one to look at.
  const changed = buttons.filter((button) => button.classList.contains("changed"));
  show(changed.at(document.getElementById("error") ? -1 : 0));
}

all(document, ".kernel").forEach(setUpKernel);
setUpPasses();
