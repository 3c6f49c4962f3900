import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { useElementSize } from "../hooks";

interface Props<T> {
  items: readonly T[];
  minColumnWidth: number;
  rowHeight: number;
  /** The item to scroll into view, whenever it changes. */
  activeIndex?: number;
  renderItem: (item: T) => ComponentChildren;
}

/** A scrolling grid that renders only the rows near its viewport. */
export function VirtualGrid<T>({ items, minColumnWidth, rowHeight, activeIndex = -1, renderItem }: Props<T>) {
  const ref = useRef<HTMLDivElement>(null);
  const { width, height } = useElementSize(ref);
  const [topRow, setTopRow] = useState(0);
  const columnCount = Math.max(1, Math.floor(width / minColumnWidth));
  const rowCount = Math.ceil(items.length / columnCount);
  const firstRow = Math.max(0, Math.min(topRow, rowCount) - 1);
  const endRow = firstRow + Math.ceil(height / rowHeight) + 3;

  const activeTop = width && activeIndex >= 0 ? Math.floor(activeIndex / columnCount) * rowHeight : null;
  useLayoutEffect(() => {
    const element = ref.current;
    if (!element || activeTop === null) return;
    element.scrollTop = Math.min(
      activeTop,
      Math.max(element.scrollTop, activeTop + 1.5 * rowHeight - element.clientHeight),
    );
  }, [activeTop, rowHeight]);

  return (
    <div
      class="virtual-grid"
      ref={ref}
      onScroll={(event) => setTopRow(Math.floor(event.currentTarget.scrollTop / rowHeight))}
    >
      <div
        style={{
          height: `${rowCount * rowHeight}px`,
          paddingTop: `${firstRow * rowHeight}px`,
          gridTemplateColumns: `repeat(${columnCount}, minmax(0, 1fr))`,
          gridAutoRows: `${rowHeight}px`,
        }}
      >
        {items.slice(firstRow * columnCount, endRow * columnCount).map(renderItem)}
      </div>
    </div>
  );
}
