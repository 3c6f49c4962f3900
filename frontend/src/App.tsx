import { redoChange, undoChange } from "./changes";
import { Banners, Notices } from "./components/Banners";
import { FilesDialog } from "./components/FilesDialog";
import { Header } from "./components/Header";
import { HistoryDialog } from "./components/HistoryDialog";
import { KeysDialog } from "./components/KeysDialog";
import { Placeholder } from "./components/primitives";
import { useKeys } from "./hooks";
import { getViewLink, navigateTo, openDialog, openSuggestedSlide, route } from "./navigation";
import { overview } from "./project";
import { SlideView } from "./viewer/SlideView";
import { AccuracyView } from "./views/AccuracyView";
import { CohortView } from "./views/CohortView";
import { SearchView } from "./views/SearchView";

const DIALOGS = { files: FilesDialog, history: HistoryDialog, keys: KeysDialog };

function CurrentView() {
  const { view, slideId } = route.value;
  if (slideId !== null) return <SlideView slideId={slideId} />;
  if (view === "search") return <SearchView />;
  if (view === "accuracy") return <AccuracyView />;
  return <CohortView showsMap={view === "map"} />;
}

export function App() {
  const setDialog = (name: typeof openDialog.value) => {
    openDialog.value = name;
  };
  useKeys({
    "Mod+z": undoChange,
    "Mod+Shift+z": redoChange,
    "Mod+y": redoChange,
    c: () => navigateTo(getViewLink("cohort")),
    s: openSuggestedSlide,
    "?": () => setDialog("keys"),
  });
  const Dialog = openDialog.value && DIALOGS[openDialog.value];
  return (
    <>
      <Header />
      <Banners />
      {overview.value ? <CurrentView /> : <Placeholder isLoading title="Opening the project" />}
      {Dialog && <Dialog onClose={() => setDialog(null)} />}
      <Notices />
    </>
  );
}
