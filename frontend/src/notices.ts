import { signal } from "@preact/signals";

export interface Notice {
  text: string;
  isError: boolean;
  retry?: () => void;
}

const TIMEOUT_MS = 4000;

export const notices = signal<Notice[]>([]);

export function dismissNotice(notice: Notice): void {
  notices.value = notices.value.filter((other) => other !== notice);
}

/** Shows `text` briefly, in place of the previous message. */
export function showMessage(text: string): void {
  const notice = { text, isError: false };
  notices.value = [...notices.value.filter((other) => other.isError), notice];
  setTimeout(() => dismissNotice(notice), TIMEOUT_MS);
}

/** Shows `error` until the user dismisses it. */
export function showError(prefix: string, error: unknown, retry?: () => void): void {
  const text = `${prefix} ${error instanceof Error ? error.message : error}`;
  notices.value = [...notices.value.filter((other) => other.text !== text), { text, isError: true, retry }];
}
