// The shapes that the scripts share with the server, for `tsc --checkJs`.

/** As in models/selection.py. */
interface FileSelection {
  start?: number;
  end?: number;
  time?: number;
  pages?: string;
  crop?: number[];
  clock?: string;
  track?: number;
  omitted?: boolean;
}

/** A file as the message box holds it. One under --media-dir has a `file:` URL for a path. */
interface BoxFile {
  path: string;
  orig_name: string;
  /** It tells the file from others in the box, whatever is chosen of it. */
  key?: string;
  selection?: FileSelection;
}

/** As in webapp/media/drafts.py. */
interface DraftFile {
  path?: string;
  url?: string;
  name: string;
  selection?: FileSelection;
}

interface RangeFields {
  start: string;
  end: string;
  pages: string;
}

interface Draft {
  text?: string;
  files?: BoxFile[];
  range?: RangeFields;
}

/** A message that is being edited: its id, the draft that it gave, and the draft that was in the box before. */
interface Edit {
  id: string;
  original: Draft;
  aside: Draft;
}

/** The generation settings by name, as their controls hold them. */
type Generation = Record<string, unknown>;

/** A part of a scan's timeline, in seconds. */
interface Segment {
  start: number;
  end: number;
}

/** What a tab has of a scan, as webapp/page/scan_view.py sends it. */
interface Findings {
  duration: number;
  axis: { length: number; clock: string; hasDates: boolean; cameras: string[]; gaps: any[]; breaks: number[] };
  files: any[];
  windows: any[];
  matches: any[];
  transcript: any[];
}

/** What webapp/page/layout.py hands over. */
interface Options {
  root: string;
  language: string;
  /** What the scripts need to know of Gradio, from gradio_internals.py. */
  gradio: Record<"toggle" | "openToggle" | "upload", string> & {
    unchanged: object;
  };
  /** The names of the generation settings, in the order of their controls. */
  generation: string[];
  sidebars: Record<string, string>;
  markup: Record<string, string>;
  words: Record<string, string>;
  maxUpload: number;
}

interface Window {
  shardchatOptions: Options;
  shardchatSignals?: Record<string, (data?: object) => void>;
}

/** A conversation's models, by their keys. See `Choice` in webapp/store/conversation.py. */
interface Choice {
  model: string;
  compared: string | null;
}

/** What an answer that is being written has, where several models are on offer. */
interface SideBySide {
  by?: string;
  beside?: string;
  isFirst?: boolean;
}
