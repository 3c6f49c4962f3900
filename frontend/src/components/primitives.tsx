import { ImageOff, type LucideIcon, X } from "lucide-preact";
import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { getClassColor } from "../project";

export const Spinner = () => <span class="spinner" aria-hidden="true" />;

export function Swatch({ name, color }: { name?: string | null; color?: string }) {
  return <span class="swatch" style={{ background: color ?? getClassColor(name) }} />;
}

interface IconButtonProps {
  icon: LucideIcon;
  title: string;
  onClick: () => unknown;
  disabled?: boolean;
  isPressed?: boolean;
}

export function IconButton({ icon: Icon, title, isPressed, ...props }: IconButtonProps) {
  return (
    <button type="button" class="icon" title={title} aria-label={title} aria-pressed={isPressed} {...props}>
      <Icon size={17} />
    </button>
  );
}

/** An empty, loading or error state that fills its container. */
export function Placeholder(props: {
  title: string;
  icon?: LucideIcon;
  isLoading?: boolean;
  children?: ComponentChildren;
}) {
  return (
    <div class="placeholder">
      {props.isLoading ? <Spinner /> : props.icon && <props.icon size={32} strokeWidth={1.5} />}
      <h2>{props.title}</h2>
      {props.children && <p>{props.children}</p>}
    </div>
  );
}

export function ErrorText({ children }: { children?: string }) {
  return children ? (
    <p class="error" role="alert">
      {children}
    </p>
  ) : null;
}

/** An image of `/api/<path>`, or an icon if it cannot be loaded. */
export function Picture({ path }: { path: string | null }) {
  const [failedPath, setFailedPath] = useState<string | null>(null);
  return (
    <span class="picture">
      {path === null || path === failedPath ? (
        <ImageOff size={20} strokeWidth={1.5} />
      ) : (
        <img key={path} src={`/api/${path}`} alt="" loading="lazy" onError={() => setFailedPath(path)} />
      )}
    </span>
  );
}

export function Dialog(props: { title: string; onClose: () => void; children: ComponentChildren }) {
  const ref = useRef<HTMLDialogElement>(null);
  useLayoutEffect(() => {
    ref.current?.showModal();
    ref.current?.querySelector<HTMLElement>("input:not([type=file])")?.focus();
  }, []);
  return (
    <dialog ref={ref} onClose={props.onClose} aria-label={props.title}>
      <header>
        <h2>{props.title}</h2>
        <IconButton icon={X} title="Close" onClick={props.onClose} />
      </header>
      {props.children}
    </dialog>
  );
}

interface FormDialogProps {
  title: string;
  submitLabel: string;
  onSubmit: (fields: Record<string, string>) => unknown;
  onClose: () => void;
  extraButton?: ComponentChildren;
  children: ComponentChildren;
}

/** A dialog that stays open, with the user's input, if `onSubmit` throws. */
export function FormDialog({
  title,
  submitLabel,
  onSubmit,
  onClose,
  extraButton,
  children,
}: FormDialogProps) {
  const [error, setError] = useState<string>();
  const [isBusy, setBusy] = useState(false);
  const submitForm = async (event: SubmitEvent) => {
    event.preventDefault();
    setBusy(true);
    try {
      await onSubmit(
        Object.fromEntries(new FormData(event.target as HTMLFormElement)) as Record<string, string>,
      );
      onClose();
    } catch (failure) {
      setError((failure as Error).message);
      setBusy(false);
    }
  };
  return (
    <Dialog title={title} onClose={onClose}>
      <form onSubmit={submitForm}>
        {children}
        <ErrorText>{error}</ErrorText>
        <footer>
          {extraButton}
          <span class="spacer" />
          <button type="button" onClick={onClose}>
            Cancel
          </button>
          <button type="submit" class="primary" disabled={isBusy}>
            {submitLabel}
          </button>
        </footer>
      </form>
    </Dialog>
  );
}
