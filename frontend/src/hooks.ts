import type { RefObject } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { requestJson } from "./api";

export interface Resource<T> {
  data?: T;
  error?: string;
  isLoading: boolean;
}

/** Loads `path`, and again when `version` changes. The old data stays meanwhile, unless the request differs. */
export function useResource<T>(path: string | null, version: unknown = null, body?: unknown): Resource<T> {
  const [result, setResult] = useState<{
    path: string;
    body: unknown;
    version: unknown;
    data?: T;
    error?: string;
  }>();
  useEffect(() => {
    if (path === null) return;
    const controller = new AbortController();
    const finish = (outcome: object) =>
      controller.signal.aborted || setResult({ path, body, version, ...outcome });
    requestJson<T>(path, body, { signal: controller.signal }).then(
      (data) => finish({ data }),
      (error: Error) => finish({ error: error.message }),
    );
    return () => controller.abort();
  }, [path, version, body]);
  if (result?.path !== path || result.body !== body) return { isLoading: path !== null };
  return { data: result.data, error: result.error, isLoading: result.version !== version };
}

/** Binds keys such as "n", "Escape" or "Mod+z", except while the user types or a dialog is open. */
export function useKeys(bindings: Record<string, () => unknown>): void {
  const current = useRef(bindings);
  current.current = bindings;
  useLayoutEffect(() => {
    const handleKey = (event: KeyboardEvent) => {
      const isTyping = (event.target as Element).matches("textarea, input:not([type=range])");
      if (isTyping || event.altKey || document.querySelector("dialog[open]")) return;
      const modifiers = event.ctrlKey || event.metaKey ? `Mod+${event.shiftKey ? "Shift+" : ""}` : "";
      const action =
        current.current[modifiers + (event.key.length === 1 ? event.key.toLowerCase() : event.key)];
      if (!action) return;
      event.preventDefault();
      event.stopPropagation(); // OpenSeadragon and Annotorious bind some of the same keys
      action();
    };
    addEventListener("keydown", handleKey, { capture: true });
    return () => removeEventListener("keydown", handleKey, { capture: true });
  }, []);
}

export function useElementSize(ref: RefObject<HTMLElement | null>): { width: number; height: number } {
  const [size, setSize] = useState({ width: 0, height: 0 });
  useLayoutEffect(() => {
    const element = ref.current;
    if (!element) return;
    const measure = () => setSize({ width: element.clientWidth, height: element.clientHeight });
    const observer = new ResizeObserver(measure);
    observer.observe(element);
    measure();
    return () => observer.disconnect();
  }, [ref]);
  return size;
}
