// Draws the timeline from the page's data. Times are seconds into the session.
"use strict";
(() => {
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("data").textContent);
  const whole = [data.start, Math.max(data.end, data.start + data.step)];
  const DASHES = [[], [7, 3], [2, 2], [9, 3, 2, 3], [4, 4]];
  const MARKERS = ["solid", "dashed", "dotted", "dashed", "dashed"];
  const AXIS_WIDTH = 104;
  const TIME_STEPS = [
    0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200,
    10800, 21600, 43200, 86400, 172800, 604800, 2592000, 31536000, 315360000,
  ];
  const BYTE_STEPS = Array.from({ length: 64 }, (_, n) => 2 ** n);
  let [view, plots, rank, marked, colours] = [whole, [], null, null, {}];

  const digits = (value) => String(Number(value.toPrecision(value >= 1000 ? 4 : 3)));
  function scaled(value, base, names) {
    const power = value < base ? 0 : Math.min(Math.floor(Math.log2(value) / Math.log2(base) + 1e-4), names.length - 1);
    return digits(value / base ** power) + names[power];
  }
  const bytes = (value) => scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB", " PiB"]);
  const UNITS = {
    bytes,
    bytes_per_second: (value) => `${bytes(value)}/s`,
    per_second: (value) => `${scaled(value, 1000, ["", "k", "M", "G"])}/s`,
    percent: (value) => `${digits(value)}%`,
    watts: (value) => `${digits(value)} W`,
    cores: (value) => `${digits(value)} cores`,
  };

  function elapsed(seconds) {
    const rounded = Math.round(seconds * 100) / 100;
    const parts = [
      [Math.floor(rounded / 86400), "d"],
      [Math.floor((rounded % 86400) / 3600), "h"],
      [Math.floor((rounded % 3600) / 60), "min"],
      [Number((rounded % 60).toFixed(2)), "s"],
    ];
    return parts.filter(([n]) => n > 0).map((part) => part.join(" ")).join(" ") || "0 s";
  }

  // A canvas cannot read light-dark(), so an element resolves each colour.
  function readColours() {
    const probe = byId("cursor");
    const names = ["ink", "quiet", "rule", "critical", "link", ...DASHES.map((_, n) => `series-${n}`)];
    for (const name of names) {
      probe.style.color = `var(--${name})`;
      colours[name] = getComputedStyle(probe).color;
    }
    probe.style.color = "";
  }
  const faded = (colour, alpha) => colour.replace("rgb(", "rgba(").replace(")", `, ${alpha})`);

  // Each signal of a panel, from the lowest of its ranks or GPUs to the highest.
  function envelopes(panel) {
    const all = new Map();
    const chosen = data.tracks.filter((it) => it.panel === panel && (rank === null || it.ranks.includes(rank)));
    for (const track of chosen) {
      const [high, low] = [track.high, track.low ?? track.high];
      const sum = all.get(track.signal);
      if (!sum) {
        all.set(track.signal, { label: track.label, limit: track.limit, high: [...high], low: [...low] });
        continue;
      }
      high.forEach((value, at) => {
        if (value === null) return;
        // A launcher's small figures would pull the lower edge of its ranks' down.
        sum.low[at] = track.isRankless ? (sum.low[at] ?? low[at]) : Math.min(sum.low[at] ?? Infinity, low[at]);
        sum.high[at] = Math.max(sum.high[at] ?? 0, value);
      });
    }
    return [...all.values()];
  }

  const isChosen = (it) => rank === null || it.rank === null || it.rank === rank;
  const span = (plot, { from, to }) => [from, to].map((it) => plot.valToPos(it, "x", true));
  const isInView = ({ from, to }) => to >= view[0] && from <= view[1];

  function clipped(plot, draw) {
    const { ctx, bbox } = plot;
    ctx.save();
    ctx.beginPath();
    ctx.rect(bbox.left - 2, bbox.top, bbox.width + 4, bbox.height);
    ctx.clip();
    ctx.setLineDash([]);
    ctx.font = `${12 * uPlot.pxRatio}px system-ui, sans-serif`;
    [ctx.textAlign, ctx.textBaseline] = ["left", "top"];
    draw(ctx, bbox, uPlot.pxRatio);
    ctx.restore();
  }

  function drawBehind(plot, panel, isFirst) {
    clipped(plot, (ctx, box, ratio) => {
      // With all ranks shown, the first one's phases stand for the others'.
      const lead = rank ?? Math.min(...data.bands.map((it) => it.rank ?? Infinity));
      const bands = data.bands.filter((it) => it.rank === null || it.rank === lead);
      const names = [...new Set(bands.map((it) => it.name))];
      for (const band of bands.filter(isInView)) {
        const [left, right] = span(plot, band).map((x) => Math.min(Math.max(x, box.left), box.left + box.width));
        ctx.fillStyle = faded(colours.quiet, names.indexOf(band.name) % 2 ? 0.16 : 0.06);
        ctx.fillRect(left, box.top, Math.max(right - left - ratio, ratio), box.height);
        if (isFirst && ctx.measureText(band.name).width + 8 * ratio < right - left) {
          ctx.fillStyle = colours.quiet;
          ctx.fillText(band.name, left + 4 * ratio, box.top + (band.nested ? 17 : 3) * ratio);
        }
      }
      for (const gap of data.gaps.filter((it) => it.panels.includes(panel) && isInView(it))) {
        const [left, right] = span(plot, gap).map((x) => Math.min(Math.max(x, box.left), box.left + box.width));
        ctx.save();
        ctx.clip(new Path2D(`M${left} ${box.top}H${right}v${box.height}H${left}z`));
        ctx.beginPath();
        for (let x = left - box.height; x < right; x += 8 * ratio) {
          ctx.moveTo(x, box.top + box.height);
          ctx.lineTo(x + box.height, box.top);
        }
        [ctx.strokeStyle, ctx.lineWidth] = [faded(colours.quiet, 0.45), ratio];
        ctx.stroke();
        ctx.restore();
      }
      if (marked) {
        const [left, right] = span(plot, marked);
        ctx.fillStyle = faded(colours.link, 0.14);
        ctx.fillRect(left - 5 * ratio, box.top, right - left + 10 * ratio, box.height);
      }
    });
  }

  function drawInFront(plot, limit, isFirst) {
    clipped(plot, (ctx, box, ratio) => {
      if (limit) {
        const y = plot.valToPos(limit, "y", true);
        ctx.fillStyle = colours.quiet;
        ctx.fillRect(box.left, y, box.width, ratio);
        ctx.fillText(`capacity ${bytes(limit)}`, box.left + 4 * ratio, y + 3 * ratio);
      }
      ctx.fillStyle = colours.critical;
      ctx.font = `bold ${ctx.font}`;
      for (const oom of data.ooms.filter(isChosen)) {
        const x = plot.valToPos(oom.at, "x", true);
        ctx.fillRect(x - ratio, box.top, 2 * ratio, box.height);
        if (isFirst && isInView({ from: oom.at, to: oom.at })) {
          const side = x > box.left + box.width / 2 ? -1 : 1;
          ctx.textAlign = side < 0 ? "right" : "left";
          ctx.fillText("Out of memory", x + side * 6 * ratio, box.top + 3 * ratio);
        }
      }
    });
  }

  function showCursor(plot) {
    if (!plot.over.matches(":hover")) return;
    const at = plot.posToVal(plot.cursor.left, "x");
    const isHere = (it) => it.from <= at && at <= it.to;
    const facts = [
      elapsed(at),
      new Date(data.originMs + at * 1000).toISOString().slice(0, 19) + "Z",
      ...new Set(data.bands.filter((it) => isHere(it) && isChosen(it)).map((it) => it.name)),
      ...new Set(data.gaps.filter(isHere).map((it) => `gap: ${it.reason}`)),
    ];
    byId("cursor").textContent = plot.cursor.left < 0 ? "" : facts.slice(0, 5).join(" · ");
  }

  function build({ id, title, unit }, isFirst) {
    const lines = envelopes(id);
    if (!lines.length) return [];
    const say = UNITS[unit];
    const highest = (values) => values.reduce((top, it) => Math.max(top, it ?? 0), 0);
    const peak = highest(lines.map((it) => highest(it.high)));
    const limit = lines.map((it) => it.limit).find((it) => it && peak > it / 2);
    const times = Array.from({ length: lines[0].high.length + 1 }, (_, at) => data.start + at * data.step);
    const paths = uPlot.paths.stepped({ align: 1 });
    const [series, bands, columns] = [[{ class: "unlisted" }], [], [times]];
    lines.forEach(({ label, high, low }, n) => {
      const colour = colours[`series-${n}`];
      const top = `peak ${say(highest(high))}`;
      const value = (_plot, _value, _series, at) => {
        if (at === null) return top;
        if ((high[at] ?? null) === null) return "not measured";
        return say(low[at]) === say(high[at]) ? say(high[at]) : `${say(low[at])} to ${say(high[at])}`;
      };
      const points = { show: false };
      bands.push({ series: [series.length, series.length + 1], fill: faded(colour, 0.16) });
      series.push({ label, value, paths, points, stroke: colour, width: 1.6, dash: DASHES[n].map((it) => it * uPlot.pxRatio) });
      series.push({ class: "unlisted", paths, points, stroke: "transparent", width: 0 });
      columns.push([...high, high.at(-1)], [...low, low.at(-1)]);
    });
    const axis = { stroke: colours.quiet, grid: { stroke: colours.rule, width: 1 }, ticks: { show: false } };
    const element = byId("plots").appendChild(document.createElement("div"));
    element.className = "plot";
    element.dataset.panel = id;
    element.appendChild(document.createElement("h3")).textContent = title;
    const options = {
      width: element.clientWidth,
      height: isFirst ? 220 : 110,
      padding: [6, 24, 0, 0],
      series,
      bands,
      legend: { markers: { dash: (_plot, at) => MARKERS[(at - 1) >> 1] } },
      scales: {
        x: { time: false, range: () => view },
        y: { range: (_plot, _min, max) => [0, unit === "percent" ? 104 : (Math.max(max ?? 0, limit ?? 0) || 1) * (isFirst ? 1.14 : 1.05)] },
      },
      axes: [
        { ...axis, size: 22, gap: 3, space: 110, incrs: TIME_STEPS, values: (_plot, ticks) => ticks.map(elapsed) },
        { ...axis, size: AXIS_WIDTH, space: 28, values: (_plot, ticks) => ticks.map(say), ...(unit.startsWith("bytes") && { incrs: BYTE_STEPS }) },
      ],
      cursor: {
        y: false,
        points: { show: false },
        sync: { key: "all" },
        drag: { x: true, setScale: false, dist: 4 },
        // The step that holds the cursor, and not the nearest edge.
        dataIdx: (_plot, _series, _at, x) => Math.min(Math.max(Math.floor((x - data.start) / data.step), 0), times.length - 2),
        bind: { dblclick: () => () => zoom(whole) },
      },
      hooks: {
        drawAxes: [(plot) => drawBehind(plot, id, isFirst)],
        draw: [(plot) => drawInFront(plot, limit, isFirst)],
        setCursor: [showCursor],
        setSelect: [
          (plot) => {
            const { left, width } = plot.select;
            if (width > 0) zoom([left, left + width].map((x) => plot.posToVal(x, "x")));
          },
        ],
      },
    };
    return [new uPlot(options, columns, element)];
  }

  function zoom([from, to]) {
    const length = Math.min(Math.max(to - from, 8 * data.step), whole[1] - whole[0]);
    const start = Math.min(Math.max((from + to - length) / 2, whole[0]), whole[1] - length);
    view = [start, start + length];
    byId("plots").dataset.view = view.join(" ");
    for (const plot of plots) {
      plot.setSelect({ left: 0, width: 0, top: 0, height: 0 }, false);
      plot.setScale("x", { min: view[0], max: view[1] });
      plot.redraw();
    }
  }

  function zoomBy(factor) {
    const [middle, half] = [(view[0] + view[1]) / 2, ((view[1] - view[0]) / 2) * factor];
    zoom([middle - half, middle + half]);
  }

  function rebuild() {
    const holder = byId("plots");
    // So that the page does not jump while it is empty.
    holder.style.minHeight = `${holder.clientHeight}px`;
    plots.forEach((plot) => plot.destroy());
    holder.replaceChildren();
    readColours();
    plots = data.panels.flatMap((panel, at) => build(panel, at === 0));
    if (!plots.length) holder.textContent = "Nothing was sampled in this time.";
    holder.style.minHeight = "";
    zoom(view);
  }

  const dark = matchMedia("(prefers-color-scheme: dark)");
  dark.addEventListener("change", rebuild);
  byId("theme").addEventListener("click", () => {
    const style = document.documentElement.style;
    const isDark = style.colorScheme ? style.colorScheme === "dark" : dark.matches;
    style.colorScheme = isDark ? "light" : "dark";
    rebuild();
  });
  byId("rank")?.addEventListener("change", ({ target }) => {
    rank = target.value === "" ? null : Number(target.value);
    rebuild();
  });
  byId("closer").addEventListener("click", () => zoomBy(0.5));
  byId("further").addEventListener("click", () => zoomBy(2));
  byId("whole").addEventListener("click", () => {
    marked = null;
    zoom(whole);
  });
  for (const link of document.querySelectorAll("a[data-from]")) {
    link.addEventListener("click", () => {
      marked = { from: Number(link.dataset.from), to: Number(link.dataset.to) };
      const margin = Math.max((marked.to - marked.from) / 4, (whole[1] - whole[0]) / 10);
      zoom([marked.from - margin, marked.to + margin]);
    });
  }
  for (const button of document.querySelectorAll(".flame button")) {
    button.addEventListener("click", () => {
      button.closest(".flame").querySelectorAll(".widened").forEach((it) => it.classList.remove("widened"));
      for (let node = button.closest(".node"); node; node = node.parentElement.closest(".node")) {
        node.classList.add("widened");
      }
    });
  }
  addEventListener("resize", () => {
    plots.forEach((plot) => plot.setSize({ width: byId("plots").clientWidth, height: plot.height }));
  });
  rebuild();
})();
