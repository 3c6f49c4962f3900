import { ScanSearch, TriangleAlert } from "lucide-preact";
import { getSlidePath } from "../api";
import { Picture, Placeholder, Swatch } from "../components/primitives";
import { useResource } from "../hooks";
import { getSlideLink, searchQuery, startSearch, tileTarget } from "../navigation";
import { overview, slidesById } from "../project";
import type { Match } from "../types";

function MatchCard({ match }: { match: Match }) {
  const slide = slidesById.value.get(match.slide_id);
  const setTarget = () => {
    tileTarget.value = { slideId: match.slide_id, tileIndex: match.tile_index };
  };
  return (
    <a class="card match" href={getSlideLink(match.slide_id)} onClick={setTarget}>
      <Picture path={slide?.has_pixels ? getSlidePath(slide.id, `crops/${match.tile_index}`) : null} />
      <span class="line">
        <strong class="spacer truncated">{match.slide_id}</strong>
        <span class="muted number" title="Cosine similarity">
          {match.score.toFixed(2)}
        </span>
      </span>
      <span class="line muted">
        {slide?.label && <Swatch name={slide.label} />}
        <span class="truncated">{slide?.label ?? "Unlabeled"}</span>
      </span>
    </a>
  );
}

function SearchResults() {
  const query = searchQuery.value;
  const { data: matches, error } = useResource<Match[]>(query && "search", null, query);
  if (!query) {
    return (
      <Placeholder icon={ScanSearch} title="Find similar tissue in the cohort">
        In a slide, press <kbd>Q</kbd> and click a tile, or press <kbd>R</kbd> and outline a region. Marks and
        patterns have a search button too.
      </Placeholder>
    );
  }
  if (error)
    return (
      <Placeholder icon={TriangleAlert} title="The search failed">
        {error}
      </Placeholder>
    );
  if (!matches)
    return (
      <Placeholder isLoading title="Searching">
        The first search indexes the cohort's tiles.
      </Placeholder>
    );
  if (matches.length === 0) return <Placeholder icon={ScanSearch} title="No other slide can be searched" />;
  return (
    <div class="matches">
      {matches.map((match) => (
        <MatchCard key={match} match={match} />
      ))}
    </div>
  );
}

export function SearchView() {
  const query = searchQuery.value;
  const supportsText = overview.value?.supports_text;
  const submitPhrase = (event: SubmitEvent) => {
    event.preventDefault();
    startSearch({ phrase: `${new FormData(event.target as HTMLFormElement).get("phrase")}` });
  };
  return (
    <main class="content">
      <form class="toolbar" onSubmit={submitPhrase}>
        <h2>Search</h2>
        <span class="muted spacer truncated">
          {query &&
            ("phrase" in query ? (
              `Tiles like “${query.phrase}”`
            ) : (
              <>
                Tiles of other slides, like the selection in{" "}
                <a href={getSlideLink(query.slide_id)}>{query.slide_id}</a>
              </>
            ))}
        </span>
        <input
          name="phrase"
          class="wide"
          type="search"
          required
          aria-label="Phrase"
          disabled={!supportsText}
          placeholder={
            supportsText ? "A phrase, such as keratin pearls" : "This encoder cannot search by phrase"
          }
        />
        <button type="submit" disabled={!supportsText}>
          Search
        </button>
      </form>
      <SearchResults />
    </main>
  );
}
