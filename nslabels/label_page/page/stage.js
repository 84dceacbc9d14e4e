// One image at full resolution, with zoom. The next few are loaded and decoded before they are needed.
function createStage(container, onReady) {
  const MAX_ZOOM = 40;
  const loaded = new Map();
  let image = null;
  let view = { zoom: 1, x: 0, y: 0 };
  let drag = null;

  function load(id) {
    if (!loaded.has(id)) {
      const picture = Object.assign(new Image(), { src: `image/${id}`, alt: "", draggable: false });
      picture.dataset.id = id;
      picture.onload = () => (picture === image ? onReady() : picture.decode().catch(() => {}));
      picture.onerror = () => {
        loaded.delete(id);
        if (picture === image) explain(picture);
      };
      loaded.set(id, picture);
    }
    return loaded.get(id);
  }

  async function explain(picture) {
    const reason = await fetch(picture.src).then((reply) => (reply.status === 400 ? reply.text() : ""), () => "");
    if (picture !== image) return;
    container.replaceChildren(element("p", "muted", reason || "This image could not be loaded."));
    picture.isBroken = Boolean(reason);
    onReady();
  }

  function place(zoom, x, y) {
    const limit = (value, size) => Math.min(Math.max(value, (size * (1 - zoom)) / 2), (size * (zoom - 1)) / 2);
    view = { zoom, x: limit(x, container.clientWidth), y: limit(y, container.clientHeight) };
    image.style.transform = `translate(${view.x}px, ${view.y}px) scale(${zoom})`;
    container.classList.toggle("zoomed", zoom > 1);
  }

  // The point under the pointer stays where it is.
  function zoomBy(factor, pointer) {
    const box = container.getBoundingClientRect();
    const x = pointer ? pointer.clientX - box.left - box.width / 2 : 0;
    const y = pointer ? pointer.clientY - box.top - box.height / 2 : 0;
    const zoom = Math.min(Math.max(view.zoom * factor, 1), MAX_ZOOM);
    place(zoom, x - ((x - view.x) * zoom) / view.zoom, y - ((y - view.y) * zoom) / view.zoom);
  }

  container.onwheel = (event) => (event.preventDefault(), zoomBy(Math.exp(-event.deltaY / 400), event));
  container.onpointerdown = (event) => {
    if (event.button) return;
    drag = { x: event.clientX, y: event.clientY, from: view, hasMoved: false };
    container.setPointerCapture(event.pointerId);
  };
  container.onpointermove = (event) => {
    if (!drag) return;
    const [right, down] = [event.clientX - drag.x, event.clientY - drag.y];
    drag.hasMoved ||= Math.hypot(right, down) > 4;
    place(view.zoom, drag.from.x + right, drag.from.y + down);
  };
  container.onpointercancel = () => (drag = null);
  container.onpointerup = (event) => {
    const fullSize = Math.max(image.naturalWidth / container.clientWidth, image.naturalHeight / container.clientHeight);
    if (drag && !drag.hasMoved) zoomBy(view.zoom > 1 ? 0 : Math.max(2.5, fullSize), event);
    drag = null;
  };

  return {
    zoomBy,
    isVisible: () => Boolean(image?.complete && image.naturalWidth),
    isBroken: () => Boolean(image?.isBroken),

    show(id, nextIds) {
      for (const kept of loaded.keys()) if (kept !== id && !nextIds.includes(kept)) loaded.delete(kept);
      const isTheSame = image?.dataset.id === String(id);
      if (!isTheSame || !(loaded.has(id) || image.isBroken)) {
        image = load(id);
        image.style.transform = "";
        view = { zoom: 1, x: 0, y: 0 };
        container.classList.remove("zoomed");
        container.replaceChildren(image);
      }
      nextIds.forEach(load);
    },
  };
}
