import { ChartScatter, Download } from "lucide-preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { saveBlob } from "../api";
import { IconButton, Placeholder } from "../components/primitives";
import { SlideCard } from "../components/SlideCard";
import { useElementSize } from "../hooks";
import { getSlideLink, listedSlides, navigateTo } from "../navigation";
import { classes, getClassColor, modelTitle, slides } from "../project";
import type { SlideRow } from "../types";

const MARGIN = 36;
const LEGEND_HEIGHT = 56;
const HIT_RADIUS = 14;
const TEXT_COLOR = "#23242c";

interface MapPoint {
  slide: SlideRow;
  x: number;
  y: number;
}

/** Draws a class's symbol. Shapes differ as well as colors. */
function drawSymbol(
  context: CanvasRenderingContext2D,
  x: number,
  y: number,
  radius: number,
  name: string | null | undefined,
  isFilled: boolean,
) {
  const index = classes.value.find((entry) => entry.name === name)?.index ?? 0;
  const cornerCount = [24, 4, 3, 5][index % 4] ?? 24;
  const outerRadius = radius * (1 + 3 / cornerCount ** 2 + 0.4 / cornerCount);
  context.beginPath();
  for (let corner = 0; corner < cornerCount; corner++) {
    const angle = (2 * Math.PI * corner) / cornerCount;
    context.lineTo(x + outerRadius * Math.sin(angle), y - outerRadius * Math.cos(angle));
  }
  context.closePath();
  context.fillStyle = isFilled ? getClassColor(name) : `${getClassColor(name)}26`;
  context.strokeStyle = isFilled ? TEXT_COLOR : getClassColor(name);
  context.lineWidth = 1.4;
  context.fill();
  context.stroke();
}

/** Draws the legend on the canvas too, so that a saved figure names its model. */
function drawMap(canvas: HTMLCanvasElement, width: number, height: number, points: MapPoint[]) {
  const scale = Math.max(2, devicePixelRatio);
  Object.assign(canvas, { width: width * scale, height: height * scale });
  const context = canvas.getContext("2d");
  if (!context) return;
  context.scale(scale, scale);
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  const radius = points.length > 1000 ? 3 : points.length > 100 ? 4.5 : 7;
  const listed = new Set(listedSlides.value);
  for (const { slide, x, y } of points.toSorted(
    (a, b) => Number(!!a.slide.label) - Number(!!b.slide.label),
  )) {
    context.globalAlpha = listed.has(slide) ? 1 : 0.12;
    drawSymbol(
      context,
      x,
      y,
      slide.label ? radius + 1.5 : radius,
      slide.label ?? slide.prediction?.name,
      !!slide.label,
    );
  }
  context.globalAlpha = 1;
  context.font = "13px system-ui, sans-serif";
  context.textBaseline = "middle";
  let left = MARGIN;
  for (const { name } of classes.value) {
    drawSymbol(context, left, height - 46, 5, name, true);
    context.fillStyle = TEXT_COLOR;
    context.fillText(name, left + 12, height - 45);
    left += context.measureText(name).width + 38;
  }
  context.fillStyle = "#626572";
  const outlined = modelTitle.value ? `predicted by ${modelTitle.value}` : "unlabeled";
  context.fillText(
    `Nearby slides have similar tissue. Solid: labeled. Outlined: ${outlined}.`,
    MARGIN - 6,
    height - 22,
  );
}

function MapCanvas({ mapped }: { mapped: SlideRow[] }) {
  const container = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const { width, height } = useElementSize(container);
  const [hovered, setHovered] = useState<MapPoint>();
  const points = mapped.map((slide) => {
    const [x = 0, y = 0] = slide.map_position ?? [];
    return {
      slide,
      x: MARGIN + x * (width - 2 * MARGIN),
      y: MARGIN + y * (height - 2 * MARGIN - LEGEND_HEIGHT),
    };
  });
  useLayoutEffect(() => {
    if (canvas.current && width) drawMap(canvas.current, width, height, points);
  }, [mapped, listedSlides.value, classes.value, width, height]);

  const findPoint = ({ offsetX, offsetY }: MouseEvent) => {
    const getDistance = ({ x, y }: MapPoint) => Math.hypot(x - offsetX, y - offsetY);
    return points
      .filter((point) => getDistance(point) < HIT_RADIUS)
      .sort((a, b) => getDistance(a) - getDistance(b))[0];
  };
  const openSlide = (point?: MapPoint) => point && navigateTo(getSlideLink(point.slide.id));
  const saveFigure = () => canvas.current?.toBlob((blob) => blob && saveBlob(blob, "map.png"));
  return (
    <div class="card map" ref={container}>
      <canvas
        ref={canvas}
        aria-label="A map of the slides by similarity"
        style={{ cursor: hovered ? "pointer" : "" }}
        onPointerMove={(event) => setHovered(findPoint(event))}
        onPointerLeave={() => setHovered(undefined)}
        onClick={(event) => openSlide(findPoint(event))}
      />
      <IconButton icon={Download} title="Save the map as PNG" onClick={saveFigure} />
      {hovered && (
        <div
          class="map-preview"
          style={{
            left: `${hovered.x + (hovered.x > width - 240 ? -216 : 16)}px`,
            top: `${Math.max(8, Math.min(hovered.y - 100, height - 224))}px`,
          }}
        >
          <SlideCard slide={hovered.slide} />
        </div>
      )}
    </div>
  );
}

export function SimilarityMap() {
  const mapped = slides.value.filter((slide) => slide.map_position);
  if (mapped.length > 0) return <MapCanvas mapped={mapped} />;
  return (
    <Placeholder
      icon={ChartScatter}
      isLoading={slides.value.some(({ status }) => status !== "failed")}
      title="There is no map yet"
    >
      It appears once the slides' features have been read and compared.
    </Placeholder>
  );
}
