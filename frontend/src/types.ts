// The JSON that the server sends. Coordinates are level-0 pixels from the corner of the slide's bounds.

export type Position = [x: number, y: number];

export interface ClassInfo {
  name: string;
  index: number;
  description: string;
}

export interface ModelInfo {
  title: string;
  summary: string;
  is_imported: boolean;
  notes: string[];
}

export interface Overview {
  name: string;
  revision: number;
  classes: ClassInfo[];
  concepts: string[];
  model: ModelInfo | null;
  has_imported_model: boolean;
  supports_text: boolean;
  activity: string;
  model_error: string;
  embedding: { is_running: boolean; message: string; error: string } | null;
}

export interface Prediction {
  model: string;
  name: string;
  probability: number;
  unfamiliar: boolean;
  seen: boolean;
  confident: boolean;
  previous: { model: string; name: string } | null;
}

export interface SlideRow {
  id: string;
  patient: string;
  status: "ready" | "pending" | "failed";
  reason: string;
  has_pixels: boolean;
  label: string | null;
  is_test: boolean;
  mark_count: number;
  prediction: Prediction | null;
  suggestion: { rank: number; reason: string } | null;
  map_position: Position | null;
}

export interface Change {
  revision: number;
  created_at: string;
  description: string;
  is_revertible: boolean;
}

export type Geometry =
  { type: "MultiPoint"; coordinates: Position[] } | { type: "Polygon"; coordinates: Position[][] };

export interface Mark {
  id: string;
  name: string;
  geometry: Geometry;
  is_pattern: boolean;
  is_ignored: boolean;
  tile_count: number | null;
}

export interface SlideImage {
  width: number;
  height: number;
  tile_px: number;
  mpp: number | null;
}

export interface TileGrid {
  corners: number[]; // x and y of each tile
  side: number;
  extent: [x: number, y: number, width: number, height: number];
  um_per_unit: number | null;
  accepts_marks: boolean;
  pixel_error: string;
}

export interface Overlay {
  title: string;
  indices: number[]; // into `palette`, for each tile
  palette: [red: number, green: number, blue: number, alpha: number][];
  ticks: [position: number, label: string][];
  end_labels: [string, string];
  caption: string;
}

export interface Pattern {
  number: number;
  title: string;
  color: string;
  tile_fraction: number;
  evidence: number;
  tile_indices: number[];
}

export interface Explanation {
  model: string;
  prediction: string;
  probabilities: [name: string, probability: number][];
  notes: string[];
  overlays: Overlay[];
  patterns: Pattern[];
  members: number[] | null; // each tile's pattern number
  top_tiles: Record<string, number[]>;
}

export interface Match {
  slide_id: string;
  tile_index: number;
  score: number;
}

export type SearchQuery = { phrase: string } | { slide_id: string; geometry: Geometry };

export interface Estimate {
  scores: { metric: string; value: number | null; low: number | null; high: number | null }[];
  slide_count: number;
  patient_count: number;
  notes: string[];
}

export interface Accuracy {
  model: string | null;
  test: Estimate;
  cross_validation: Estimate;
  candidate_count: number;
}
